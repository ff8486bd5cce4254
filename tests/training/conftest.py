import shutil

import pytest
from file_helpers import write_nifti_array

from pneumetry.io.reference_masks import ReferenceMasks
from pneumetry.segmentation.preprocessing import SliceNetworkSpec
from pneumetry.synthesis.phantom import make_phantom
from pneumetry.training.data.cache import DiskArrayCache
from pneumetry.training.data.examples import build_training_example


@pytest.fixture(scope="session")
def tiny_spec():
    """A lesion network on the phantom's grid, which trains in milliseconds per step."""
    return SliceNetworkSpec(
        pixel_mm=2.5,
        slice_mm=5,
        context_mm=(-5, 0, 5),
        window_hu=(-1024, 400),
        detail_hu=(-1000, -550),
        sees_lungs=True,
        widths=(4, 8),
    )


@pytest.fixture(scope="session")
def training_example(phantom, tiny_spec):
    """The phantom with its lung and pattern labels, on the grid of `tiny_spec`."""
    references = ReferenceMasks(phantom.lungs.axial, phantom.lesions.axial, True)
    return build_training_example(phantom.scan, references, tiny_spec, None)


@pytest.fixture
def array_cache(tmp_path):
    return DiskArrayCache(tmp_path)


@pytest.fixture
def short_calibration(monkeypatch):
    """Calibrate quantization on one batch, which takes most of the time out of a brief run."""
    monkeypatch.setattr("pneumetry.training.export._CALIBRATION_BATCH_COUNT", 1)


@pytest.fixture
def case_directory(phantom_directory, tmp_path_factory):
    """A private copy of the scans and masks of `phantom_directory`, for a test's case list."""
    directory = tmp_path_factory.mktemp("cases")
    for path in phantom_directory.glob("*.nii"):
        shutil.copy(path, directory)
    return directory


@pytest.fixture(scope="session")
def thin_slice_directory(tmp_path_factory):
    """Phantoms that a twin accepts: sick/a, sick/b and healthy/c, with their masks at the top."""
    directory = tmp_path_factory.mktemp("thin_slices")
    for seed, (domain, name) in enumerate([("sick", "a"), ("sick", "b"), ("healthy", "c")]):
        phantom = make_phantom((3, 3, 3), include_lesions=domain == "sick", seed=seed)
        affine = phantom.scan.grid.affine
        (directory / domain).mkdir(exist_ok=True)
        write_nifti_array(directory / domain / f"{name}.nii", phantom.scan.hu, affine)
        write_nifti_array(directory / f"{name}_lesions.nii", phantom.lesions.array, affine)
    write_nifti_array(directory / "lungs.nii", phantom.lungs.array, affine)
    return directory
