"""Box-shaped lungs, whose measurements can be derived by hand."""

import numpy as np

from pneumetry import Scan
from pneumetry.imaging.grid import Grid
from pneumetry.imaging.metadata import AcquisitionMetadata
from pneumetry.imaging.structures import LEFT, RIGHT
from pneumetry.measure.layers import measure_layers

#: On the coarse grid, a voxel is 1 mL and each lung is 6 x 12 x 4 voxels.
COARSE_SHAPE = (8, 14, 12)
COARSE_SPACING_MM = (10, 10, 10)
COARSE_RIGHT_LUNG = np.s_[1:7, 1:13, 1:5]
COARSE_LEFT_LUNG = np.s_[1:7, 1:13, 7:11]

#: On the fine grid, the lungs touch, and each is 120 mm from front to back.
FINE_SHAPE = (40, 140, 150)
FINE_SPACING_MM = (2, 1, 1)
Z_MM, Y_MM, X_MM = (
    indices * step_mm
    for indices, step_mm in zip(np.indices(FINE_SHAPE, sparse=True), FINE_SPACING_MM, strict=True)
)


def make_coarse_arrays():
    """Return the HU, lungs and empty lesions of a chest whose lungs are at -800 HU."""
    hu, lungs, lesions = np.zeros((3, *COARSE_SHAPE), int)
    lungs[COARSE_LEFT_LUNG] = LEFT
    lungs[COARSE_RIGHT_LUNG] = RIGHT
    hu[lungs > 0] = -800
    return hu, lungs, lesions


def measure_coarse_arrays(hu, lungs, lesions, **other_layers):
    """Return the `LayerMeasurements` of arrays on the coarse grid."""
    grid = Grid.from_axial(COARSE_SHAPE, COARSE_SPACING_MM)
    layers = {"lungs": lungs, "lesions": lesions, **other_layers}
    scan = Scan(grid.to_native_view(hu), grid.affine)
    return measure_layers(scan, {name: codes.astype(np.uint8) for name, codes in layers.items()})


def make_ball(center_mm, radius_mm):
    """Return the mask of a ball on the fine grid."""
    z_mm, y_mm, x_mm = center_mm
    return (Z_MM - z_mm) ** 2 + (Y_MM - y_mm) ** 2 + (X_MM - x_mm) ** 2 <= radius_mm**2


def make_fine_chest(lesions=0, lung_hu=-800, position="supine"):
    """Return a scan and its layers on the fine grid. The lower lobes are below z = 40 mm."""
    lungs = np.zeros(FINE_SHAPE, np.uint8)
    lungs[2:38, 10:130, 5:75] = RIGHT
    lungs[2:38, 10:130, 75:145] = LEFT
    lung_mask = lungs > 0
    is_lower = Z_MM < 40
    lobes = np.where(lungs == LEFT, np.where(is_lower, 2, 1), np.where(is_lower, 5, 3))
    layers = {"lungs": lungs, "lesions": lesions * lung_mask, "lobes": lobes * lung_mask}
    grid = Grid.from_axial(FINE_SHAPE, FINE_SPACING_MM)
    acquisition = AcquisitionMetadata(position=position)
    scan = Scan(grid.to_native_view(lung_hu * lung_mask), grid.affine, acquisition=acquisition)
    return scan, {name: codes.astype(np.uint8) for name, codes in layers.items()}
