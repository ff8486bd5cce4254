"""Time and score `compare` beside itk-elastix: python benchmarks/followup_elastix.py SCAN

Both recover a breath of 20 mm. Pneumetry's time is the whole command, from two results to its
report. The time of elastix is its registration alone, affine and then B-spline, within lung masks.
This needs `itk-elastix`.

Targets, for 250 slices: 6 s and 1.5 GB, five times as fast as elastix and no less accurate.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from followup import compute_mean_warp_error_mm, simulate_followup_breath
from scipy import ndimage

import pneumetry

#: A small process starts the command, because a child's peak memory includes its parent's.
TIMING_SCRIPT = (
    "from harness import time_command; import sys; print(time_command(*sys.argv[1:], run_count=3))"
)


def register_with_elastix(before, after):
    """Return the duration in seconds, and the displacement in millimetres by axis."""
    import itk

    def create_image(array, result):
        image = itk.image_from_array(array)
        image.SetSpacing(result.image.grid.axial_spacing_mm[::-1])
        return image

    fixed, moving = (create_image(item.image.axial.astype("f"), item) for item in (after, before))
    dilated_lungs = ndimage.binary_dilation(after.lungs.axial, iterations=3)
    fixed_mask = create_image(dilated_lungs.view(np.uint8), after)
    parameters = itk.ParameterObject.New()
    parameters.AddParameterMap(parameters.GetDefaultParameterMap("affine", 3))
    # The usual configuration for lungs: correlation, four scales, and a finest grid of 10 mm.
    spline = parameters.GetDefaultParameterMap("bspline", 4, 10.0)
    spline["Metric"] = ["AdvancedNormalizedCorrelation"]
    spline["Registration"] = ["MultiResolutionRegistration"]
    spline["ImageSampler"] = ["RandomSparseMask"]
    spline["MaximumNumberOfIterations"] = ["500"]
    parameters.AddParameterMap(spline)
    register_images = itk.elastix_registration_method  # ITK loads its modules on first access.
    start_s = time.perf_counter()
    _, transform = register_images(
        fixed, moving, parameter_object=parameters, fixed_mask=fixed_mask, log_to_console=False
    )
    duration_s = time.perf_counter() - start_s
    with tempfile.TemporaryDirectory() as directory:
        field = itk.transformix_deformation_field(moving, transform, output_directory=directory)
    return duration_s, np.moveaxis(itk.array_from_image(field), 3, 0)[::-1]


def time_compare_command(before, after):
    with tempfile.TemporaryDirectory() as directory:
        paths = before.save(Path(directory, "before")), after.save(Path(directory, "after"))
        arguments = ["compare", *paths, "-o", Path(directory, "change")]
        command = [sys.executable, "-c", TIMING_SCRIPT, *arguments]
        return subprocess.check_output(command, cwd=Path(__file__).parent / "speed", text=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan")
    before = pneumetry.analyze(parser.parse_args().scan)
    later_scan, field_mm = simulate_followup_breath(before)
    after = pneumetry.analyze(later_scan)
    usage, is_lung = time_compare_command(before, after).strip(), after.lungs.axial > 0
    warp = pneumetry.compare(before, after).warp
    error_mm = compute_mean_warp_error_mm(warp, later_scan, is_lung, field_mm)
    print(f"pneumetry: {usage}, mean error {error_mm:.2f} mm", flush=True)
    duration_s, elastix_field_mm = register_with_elastix(before, after)
    error_mm = np.linalg.norm(elastix_field_mm[:, is_lung] - field_mm[:, is_lung], axis=0).mean()
    print(f"elastix: {duration_s:.1f} s, mean error {error_mm:.2f} mm")


if __name__ == "__main__":
    main()
