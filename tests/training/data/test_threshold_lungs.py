import numpy as np

from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.imaging.structures import LEFT, RIGHT
from pneumetry.synthesis.phantom import make_phantom
from pneumetry.training.data.threshold_lungs import derive_lung_labels, find_enclosed_masses


def test_derive_lung_labels_includes_lesions_and_excludes_trachea_and_stomach():
    spacing_mm = (2.5, 1.4, 1.4)
    phantom = make_phantom(spacing_mm)
    hu = phantom.scan.axial
    reference = phantom.lungs.axial
    lungs = derive_lung_labels(hu.astype("f"), phantom.lesions.axial > 0, spacing_mm)
    for side in (LEFT, RIGHT):
        assert compute_overlap_metrics(lungs == side, reference == side).dice > 0.98
    is_extrapulmonary_gas = (reference == 0) & (hu < -950)
    assert np.count_nonzero(lungs[is_extrapulmonary_gas]) * phantom.scan.grid.voxel_ml < 2


def test_find_enclosed_masses_finds_mass_on_vessel_but_not_diaphragm_dome():
    z, y, x = np.indices((50, 50, 50))
    mass = np.sqrt((z - 32) ** 2 + (y - 25) ** 2 + (x - 25) ** 2) < 6
    vessel = (np.hypot(z - 32, y - 25) < 1.5) & (x > 25)
    dome = np.sqrt(z**2 + (y - 25) ** 2 + (x - 25) ** 2) < 15
    lung = np.pad(~(mass | vessel | dome), 3)
    masses = find_enclosed_masses(lung, (2.5, 2.5, 2.5))[3:-3, 3:-3, 3:-3]
    assert masses[mass].all()
    assert not masses[dome].any()
