"""Generating inputs, and timing whole processes."""

import csv
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).parent


@dataclass(frozen=True)
class ResourceUsage:
    seconds: float
    cpu_seconds: float
    megabytes: float

    @classmethod
    def aggregate_runs(cls, usages):
        """Return the median times and the peak memory of `usages`."""
        seconds, cpu_seconds, megabytes = zip(*map(astuple, usages), strict=True)
        return cls(statistics.median(seconds), statistics.median(cpu_seconds), max(megabytes))

    def __str__(self):
        return f"{self.seconds:7.2f} s {self.cpu_seconds:7.2f} CPU s {self.megabytes:6.0f} MB"


def run_python(*arguments, source_directory=None):
    """Run Python, and return its output and usage. The memory is that of its largest process.

    `source_directory` holds another release to import.
    """
    start_s = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | ({"PYTHONPATH": str(source_directory)} if source_directory else {}),
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: python {' '.join(map(str, arguments))}\n{output}")
    seconds, cpu_seconds = time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime
    return output, ResourceUsage(seconds, cpu_seconds, usage.ru_maxrss / 1024)


def time_command(*arguments, run_count=1, source_directory=None):
    """Return the usage of a pneumetry command, over `run_count` runs."""
    return ResourceUsage.aggregate_runs(
        run_python("-m", "pneumetry", *arguments, source_directory=source_directory)[1]
        for _ in range(run_count)
    )


def print_timing(title, usage, remark=""):
    print(f"  {title:28}{usage}   {remark}".rstrip(), flush=True)


def run_script(name, *arguments):
    """Return the output of a script. It is not imported, because children inherit peak memory."""
    command = [sys.executable, SCRIPT_DIRECTORY / f"{name}.py", *map(str, arguments)]
    return subprocess.check_output(command, text=True).rstrip()


class BenchmarkHarness:
    """The inputs and the work directory that every suite shares."""

    def __init__(self, scans, work_directory, baseline_source_directory=None):
        self.work_directory = work_directory
        self.output_directory = work_directory / "out"
        self.baseline_source_directory = baseline_source_directory
        self._source_scan = scans[0] if scans else ""
        self.scans = scans or [self.get_resampled_scan(250, "dicom")]

    def get_resampled_scan(self, slice_count, suffix, pixel_count=512):
        """Return the path of the first scan at another size, generating it on first use."""
        path = self.work_directory / f"{slice_count}-{pixel_count}.{suffix}"
        if not path.exists():
            run_script("make_input", self._source_scan, path, slice_count, pixel_count)
        return path

    def time_single_analysis(self, scan, *options, source_directory=None):
        """Return the usage of one `pneumetry analyze` into a new directory."""
        shutil.rmtree(self.output_directory, ignore_errors=True)
        arguments = ("analyze", scan, "-o", self.output_directory, *options)
        return time_command(*arguments, source_directory=source_directory)

    def report_analysis_timing(self, title, scan, *options, run_count=3):
        """Print and return the usage of `pneumetry analyze`, with the last run's step timings."""
        usage = ResourceUsage.aggregate_runs(
            self.time_single_analysis(scan, *options) for _ in range(run_count)
        )
        timings_s = self.read_result_json()["timings_s"]
        print_timing(title, usage, "  ".join(f"{name} {timings_s[name]:.2f}" for name in timings_s))
        return usage

    def read_result_json(self):
        return json.loads((self.output_directory / "result.json").read_text())

    @cached_property
    def default_usage(self):
        """The usage of the default command on the first scan."""
        return self.report_analysis_timing("one command", self.scans[0])

    def write_case_list(self, rows, header="image"):
        path = self.work_directory / "cases.csv"
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header.split(","), *rows])
        return path
