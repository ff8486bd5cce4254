"""Measure how much the twin changes vessels, airways, fissures and the lung as a whole.

python benchmarks/twin_anatomy.py CASES.csv FOLD [LUNG_MODEL]

The structures are selected by density and shape, over 4 mm from the pleura and from any lesion of
the reference mask. Target: a mean change of under 10 HU in clear scans.
"""

import argparse

import numpy as np
from scipy import ndimage

import pneumetry
from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.io.case_list import read_case_list
from pneumetry.io.reference_masks import read_reference_masks

MARGIN_MM = 4
HESSIAN_SIGMA_MM = 1.2
MIN_VESSEL_HU = -300
MAX_AIRWAY_HU = -950
FISSURE_HU = (-850, -550)
MIN_SHEET_CURVATURE_HU = 15
MAX_SHEET_EIGENVALUE_RATIO = 0.25


def detect_sheets(hu, spacing_mm, candidates):
    """Return the `candidates` at which the density falls steeply along one direction only."""
    sigma = np.divide(HESSIAN_SIGMA_MM, spacing_mm)
    hessian = np.zeros((candidates.sum(), 3, 3), np.float32)
    for row, column in zip(*np.tril_indices(3), strict=True):
        derivative = ndimage.gaussian_filter(hu, sigma, np.bincount([row, column], minlength=3))
        hessian[:, row, column] = derivative[candidates] * sigma[row] * sigma[column]
    first, second, _ = np.linalg.eigvalsh(hessian).T
    is_sheet = np.zeros(hu.shape, bool)
    is_planar = np.abs(second) < MAX_SHEET_EIGENVALUE_RATIO * -first
    is_sheet[candidates] = (first < -MIN_SHEET_CURVATURE_HU) & is_planar
    return is_sheet


def report_twin_changes(case, lung_model):
    result = pneumetry.analyze(case.image, method="twin", lung_model=lung_model)
    box, spacing_mm = compute_bounding_box(result.lungs.axial), result.image.grid.axial_spacing_mm
    hu, change_hu = result.image.axial[box].astype("f"), np.abs(result.maps["difference"][box])
    is_clear = (result.lungs.axial > 0) & (read_reference_masks(case, result.image).lesions == 0)
    interior = ndimage.distance_transform_edt(is_clear[box], spacing_mm) > MARGIN_MM
    fissure_candidates = interior & (hu > FISSURE_HU[0]) & (hu < FISSURE_HU[1])
    structures = {
        "vessels": interior & (hu > MIN_VESSEL_HU),
        "airways": interior & (hu < MAX_AIRWAY_HU),
        "fissures": detect_sheets(hu, spacing_mm, fissure_candidates),
    }
    changes = ", ".join(f"{name} {change_hu[mask].mean():.1f}" for name, mask in structures.items())
    mean_change_hu = result.twin.mean_hu_change["both"]
    print(
        f"{case.id}: whole lung {mean_change_hu:.1f} HU; absolute change in {changes} HU",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case_list")
    parser.add_argument("fold")
    parser.add_argument("lung_model", nargs="?")
    options = parser.parse_args()
    for case in read_case_list(options.case_list):
        if case.fold == options.fold and (case.is_lesion_free or "coronacases" in case.id):
            report_twin_changes(case, options.lung_model)


if __name__ == "__main__":
    main()
