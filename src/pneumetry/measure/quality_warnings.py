"""The warnings about a scan's coverage, acquisition and orientation that qualify its numbers."""

from collections.abc import Iterator

from pneumetry.errors import ResultWarning
from pneumetry.imaging.orientation import BodyOrientation
from pneumetry.imaging.truncation import SEVERE_TRUNCATION_FRACTION
from pneumetry.imaging.volumes import Scan
from pneumetry.measure.quality_checks import AnatomyChecker
from pneumetry.measure.regions import Measurements

THICK_SLICE_THRESHOLD_MM = 3.5
_MILD_TRUNCATION_FRACTION = 0.03
_PLAUSIBLE_LUNG_RANGE_ML = (1200, 9000)
_MAX_NONAERATED_BOUNDARY_MM2 = 3000


def find_quality_warnings(
    scan: Scan,
    anatomy: AnatomyChecker,
    measurements: Measurements,
    truncation_fraction: float,
    orientation: BodyOrientation,
) -> list[ResultWarning]:
    """Return the warnings about `scan` and its lungs. `anatomy` is in the standard orientation."""
    return [
        *_find_lung_warnings(anatomy, measurements, truncation_fraction),
        *_find_acquisition_warnings(scan, anatomy),
        *_find_orientation_warnings(orientation),
    ]


def _find_lung_warnings(
    anatomy: AnatomyChecker, measurements: Measurements, truncation_fraction: float
) -> Iterator[ResultWarning]:
    if truncation_fraction >= SEVERE_TRUNCATION_FRACTION:
        yield ResultWarning(
            "partial_coverage",
            "Much of the lung is outside the scan. Numbers are for the scanned part, and pattern "
            "and extent are not graded.",
        )
    else:
        if truncation_fraction >= _MILD_TRUNCATION_FRACTION:
            yield ResultWarning(
                "partial_coverage", "The scan cuts off a little lung, so volumes are too low."
            )
        volume_ml = measurements.both.volume_ml
        min_ml, max_ml = _PLAUSIBLE_LUNG_RANGE_ML
        if not min_ml <= volume_ml <= max_ml:
            yield ResultWarning(
                "implausible_lung_volume",
                f"A lung volume of {volume_ml:.0f} mL is implausible for an adult ({min_ml} to "
                f"{max_ml} mL). Check the outline and the voxel size.",
            )
    for side, region in (("left", measurements.left), ("right", measurements.right)):
        if not region.volume_ml:
            yield ResultWarning(
                "one_lung", f"No {side} lung was found. It may be absent, collapsed or unscanned."
            )
    if anatomy.measure_nonaerated_boundary_mm2() > _MAX_NONAERATED_BOUNDARY_MM2:
        yield ResultWarning(
            "airless_lung_at_wall",
            "Non-aerated lung abuts the chest wall, diaphragm or mediastinum. Its edge is "
            "uncertain there, and so is its boundary with any effusion.",
        )


def _find_acquisition_warnings(scan: Scan, anatomy: AnatomyChecker) -> Iterator[ResultWarning]:
    acquisition = scan.acquisition
    thickness_mm = max(*scan.grid.spacing_mm, acquisition.thickness_mm or 0)
    if thickness_mm > THICK_SLICE_THRESHOLD_MM:
        yield ResultWarning(
            "thick_slices",
            f"Slices are {thickness_mm:.3g} mm thick or apart. Small lesions may be missed, and "
            "partial volume can look like a faint lesion.",
        )
    if acquisition.has_contrast or anatomy.has_contrast_enhancement():
        yield ResultWarning(
            "contrast",
            "The scan appears to have contrast, which raises lung density and tissue mass.",
        )
    if acquisition.is_lossy:
        yield ResultWarning(
            "lossy_compression", "The images had lossy compression, which alters HU."
        )
    if acquisition.window_hu:
        min_hu, max_hu = acquisition.window_hu
        yield ResultWarning(
            "estimated_hu",
            f"HU are estimated from an 8-bit image with the window {min_hu:g} to {max_hu:g}. "
            "Density, gas and mass are approximate.",
        )
    if image_count := acquisition.skipped_image_count:
        yield ResultWarning(
            "images_left_out",
            f"The series has images ({image_count}) that are not measured: they repeat a slice "
            "position, belong to another phase or pass, or differ in size or orientation.",
        )
    if image_kind := acquisition.described_image_kind:
        yield ResultWarning(
            "series_description",
            f"The series' description suggests {image_kind}. Its coded attributes say that it is "
            "an ordinary CT, and it was measured as one.",
        )
    if acquisition.is_resampled:
        yield ResultWarning(
            "resampled",
            f"Slices were unevenly spaced, and were resampled to {scan.grid.spacing_mm[2]:.3g} mm. "
            "The masks lie on that grid.",
        )


def _find_orientation_warnings(orientation: BodyOrientation) -> Iterator[ResultWarning]:
    if conflicts := orientation.describe_conflicts():
        consequence = (
            "Sides and lobes follow the header, so check them."
            if orientation.is_upright
            else "Sides, lobes and zones follow the anatomy. Gravity bands follow the header, so "
            "check them."
        )
        yield ResultWarning(
            "orientation_mismatch",
            f"The anatomy contradicts the header's orientation: {' and '.join(conflicts)}. "
            f"{consequence}",
        )
