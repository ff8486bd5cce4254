"""The benchmark suites, in order of importance. Each docstring gives the suite's targets."""

import shutil
import statistics
from functools import cache

from harness import (
    SCRIPT_DIRECTORY,
    ResourceUsage,
    print_timing,
    run_python,
    run_script,
    time_command,
)


@cache
def _time_lungmask_s(slice_count):
    return float(run_script("lungmask_network", slice_count))


def _print_lungmask_speedup(harness, usage):
    scan = harness.read_result_json()["scan"]
    slice_count = scan["shape"][scan["axial_axis"]]
    lungmask_s = _time_lungmask_s(slice_count)
    speedup = lungmask_s / usage.seconds
    print(f"    lungmask's network, {slice_count} slices: {lungmask_s:.0f} s, {speedup:.0f}x")


def time_default(harness):
    """120 times lungmask's network, 1.3 times SimpleITK's read, under 600 MB; lobes in 0.3 s."""
    scan, usages, baseline_usages, reads, step_timings = harness.scans[0], [], [], [], []
    for _ in range(5):  # The runs are interleaved, so that all meet the same conditions.
        if directory := harness.baseline_source_directory:
            baseline_usages.append(harness.time_single_analysis(scan, source_directory=directory))
        reads.append(run_python(SCRIPT_DIRECTORY / "simpleitk_read.py", scan))
        usages.append(harness.time_single_analysis(scan))
        step_timings.append(harness.read_result_json()["timings_s"])
    harness.default_usage = usage = ResourceUsage.aggregate_runs(usages)
    medians = (
        f"{name} {statistics.median(timings[name] for timings in step_timings):.2f}"
        for name in step_timings[0]
    )
    print_timing("analyze", usage, "  ".join(medians))
    print("    each run:", *(f"{run.seconds:.2f}" for run in usages))
    if baseline_usages:
        print_timing("the earlier release", ResourceUsage.aggregate_runs(baseline_usages))
    sitk_usage = ResourceUsage.aggregate_runs(read_usage for _, read_usage in reads)
    read_s = statistics.median(float(output.split()[-1]) for output, _ in reads)
    print_timing(
        "SimpleITK, as a command", sitk_usage, f"{usage.seconds / sitk_usage.seconds:.2f}x"
    )
    print(f"    its read alone: {read_s:.2f} s, {usage.seconds / read_s:.2f}x", flush=True)
    _print_lungmask_speedup(harness, usage)


def time_exports(harness):
    """pdf,dicom in twice the default's time, and under 800 MB."""
    for kinds in ("pdf,dicom", "pdf", "slicer"):
        usage = ResourceUsage.aggregate_runs(
            harness.time_single_analysis(harness.scans[0], "--export", kinds) for _ in range(3)
        )
        ratio = usage.seconds / harness.default_usage.seconds
        print_timing(f"--export {kinds}", usage, f"{ratio:.2f}x")


def time_batch(harness):
    """A case in 50% of a single command's time; time and memory constant from 6 to 30 cases."""
    study_directory = harness.work_directory / "study"
    readings_path = harness.work_directory / "readings.csv"
    for case_count in (6, 30):
        rows = [(harness.scans[0], index % 2) for index in range(case_count)]
        case_list = harness.write_case_list(rows, "image,group")
        usage = time_command("batch", case_list, "-o", study_directory)
        case_s = usage.seconds / case_count
        remark = f"{case_s:.2f} s each, {case_s / harness.default_usage.seconds:.0%}"
        print_timing(f"{case_count} cases", usage, remark)
        lines = (f"case-{number:04},R,{number % 40}\n" for number in range(1, case_count + 1))
        readings_path.write_text("id,reader,percent\n" + "".join(lines))
        for title, arguments in {
            "rerun": ("batch", case_list, "-o", study_directory),
            "cohort": ("cohort", study_directory),
            "agreement": ("agreement", study_directory, "--readings", readings_path),
        }.items():
            print_timing(f"  {title}", time_command(*arguments))
        shutil.rmtree(study_directory)


def time_receive(harness):
    """A series measured in 50% of a single command's time, and its results returned in 5 s."""
    print(f"  one command takes {harness.default_usage.seconds:.2f} s")
    print(run_script("../dicom_node", harness.scans[0], "--series", 10))


def time_compare(harness):
    """Two results in 6 s and 1.5 GB, five times as fast as elastix and no less accurate."""
    print(run_script("../followup_elastix", harness.scans[0]))


def time_viewer(harness):
    """On 500 slices: the first image in 2 s, a slice in 16 ms, a stroke in 50 ms, a click in
    0.3 s, under 1.5 GB; and in a study, the next case in 0.5 s."""
    case_list = harness.write_case_list([[harness.get_resampled_scan(500, "dicom")]] * 4)
    study_directory = harness.work_directory / "viewer-study"
    time_command("batch", case_list, "-o", study_directory)
    print(run_script("viewer_latency", study_directory))
    print(run_script("viewer_latency", study_directory / "case-0001"))


def time_start(harness):
    """--help in 0.2 s."""
    print_timing("--help", time_command("--help", run_count=7))
    print_timing("demo", time_command("demo", "-o", harness.work_directory / "demo", run_count=3))


def time_scans(harness):
    """Each further scan at its own size, in under 1 GB."""
    for scan in harness.scans[1:]:
        harness.report_analysis_timing(scan.name[-26:], scan)


def time_python(harness):
    """The Python functions, in a process that has already analyzed one scan."""
    print(run_script("python_api", harness.scans[0], harness.work_directory / "saved"))


def time_cohort(harness):
    """2,000 cases, of 1,000 patients in two groups, with an outcome: under 10 s and 500 MB."""
    study_directory = harness.work_directory / "study"
    outcome_options = ("--clinical", study_directory / "clinical.csv", "--outcome", "died")
    for case_count in (20, 2000):
        time_command("batch", harness.write_case_list([harness.scans[:1]]), "-o", study_directory)
        run_script("make_study", study_directory, case_count)
        print_timing(f"{case_count} cases", time_command("cohort", study_directory))
        print_timing("  with an outcome", time_command("cohort", study_directory, *outcome_options))
        shutil.rmtree(study_directory)


def time_methods(harness):
    """The twin 15 times lungmask's network, in 1.5 GB; the ensemble 4 times, in 2 GB."""
    scan = harness.scans[0]
    for method in ("twin", "ensemble"):
        usage = harness.report_analysis_timing(method, scan, "--method", method, run_count=1)
        _print_lungmask_speedup(harness, usage)
    harness.report_analysis_timing("threshold", scan, "--method", "threshold", run_count=1)
    harness.report_analysis_timing("--repair-lungs", scan, "--repair-lungs", run_count=1)
    output_directory = harness.work_directory / "synthetic"
    print_timing("synthesize", time_command("synthesize", scan, "-o", output_directory))


def time_sizes(harness):
    """Ten times the slices in at most ten times the time and memory."""
    for suffix in ("dicom", "nii.gz"):
        for slice_count in (1, 60, 250, 2000):
            scan = harness.get_resampled_scan(slice_count, suffix)
            harness.report_analysis_timing(f"{slice_count} slices, {suffix}", scan, run_count=1)


def time_training(harness):
    """Ten steps of fine-tuning, as a whole command with its preparation and export."""
    harness.time_single_analysis(harness.scans[0])
    layers = ("lungs", "lobes", "lesions")
    row = [harness.scans[0], *(harness.output_directory / f"{name}.nii.gz" for name in layers)]
    case_list = harness.write_case_list([row], ",".join(["image", *layers]))
    options = ("--start-from", "bundled", "--hold-out", "none", "--steps", 10)
    for name in ("lesions", "lungs", "chest", "lobes"):
        directory = harness.work_directory / f"model-{name}"
        command = ["lobes"] if name == "lobes" else ["unet", "--networks", name]
        print_timing(name, time_command("train", *command, case_list, "-o", directory, *options))


def time_cyclegan(harness):
    """A training step of the paper's size, twice as fast as a plain fp32 loop."""
    print(run_script("cyclegan_step"))


def time_largest(harness):
    """2,000 slices of 1024 x 1024 in under 12 GB."""
    scan = harness.get_resampled_scan(2000, "nii", 1024)
    harness.report_analysis_timing("NIfTI", scan, run_count=1)
    scan.unlink()


BENCHMARK_SUITES = {
    suite.__name__.removeprefix("time_"): suite
    for suite in (
        time_default,
        time_exports,
        time_batch,
        time_receive,
        time_compare,
        time_viewer,
        time_start,
        time_scans,
        time_python,
        time_cohort,
        time_methods,
        time_sizes,
        time_training,
        time_cyclegan,
        time_largest,
    )
}
