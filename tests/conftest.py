"""Fixtures that tests of every package share."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from file_helpers import make_slice_datasets, write_dicom_datasets, write_nifti_array
from hypothesis import settings

import pneumetry
from pneumetry.synthesis.phantom import make_phantom

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
CHROMIUM_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run
    --disable-background-networking --disable-component-update --disable-sync
    --window-size=1280,1000"""
CLI_TIMEOUT_S = 240

# OpenMP threads that spin while they wait make training very slow on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_directory():
    """The real scans. A test that uses them is skipped where they are absent."""
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("the real scans in ../shared/data are absent")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def phantom():
    return make_phantom((5.0, 2.5, 2.5))


@pytest.fixture(scope="session")
def result(phantom):
    """The phantom's result with the default options."""
    return pneumetry.analyze(phantom.scan)


@pytest.fixture(scope="session")
def incomplete_lungs(phantom):
    """The phantom's reference lungs, without the region around its consolidation."""
    lungs = phantom.lungs.axial.copy()
    lungs[20:29, 72:92, 28:48] = 0
    return pneumetry.LabelMap(lungs, phantom.scan.grid)


@pytest.fixture(scope="session")
def run_cli():
    """A function that runs the `pneumetry` command in a subprocess."""

    def run_command(*arguments, prefix=(), **options):
        command = [*prefix, sys.executable, "-m", "pneumetry", *map(str, arguments)]
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("ORT_")
        }
        return subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=CLI_TIMEOUT_S,
            env=environment,
            **options,
        )

    return run_command


@pytest.fixture(scope="session")
def phantom_directory(tmp_path_factory):
    """Three phantoms with their masks. `a.nii` and `b.nii` have lesions, and `c.nii` has none."""
    directory = tmp_path_factory.mktemp("phantoms")
    for name, scale in (("a", 1), ("b", 0.9), ("c", 0.95)):
        phantom = make_phantom((10, 2.5, 2.5), seed=ord(name), include_lesions=name != "c")
        affine = phantom.scan.grid.affine @ np.diag([scale, scale, scale, 1])
        write_nifti_array(directory / f"{name}.nii", phantom.scan.hu, affine)
        write_nifti_array(directory / f"{name}_lungs.nii", phantom.lungs.array, affine)
        write_nifti_array(directory / f"{name}_lesions.nii", phantom.lesions.array, affine)
    return directory


@pytest.fixture(scope="session")
def session_study_directory(phantom_directory, phantom, tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    write_dicom_datasets(directory / "dicom", make_slice_datasets(phantom.scan))
    images = {
        "d": "dicom",
        **{name: phantom_directory / f"{name}.nii" for name in "abc"},
        "gone": "gone.nii",
    }
    rows = "".join(f"{name},{image}\n" for name, image in images.items())
    (directory / "cases.csv").write_text("id,image\n" + rows)
    study = pneumetry.batch(directory / "cases.csv", directory / "study", workers=0)
    assert [case.ok for case in study.cases] == [True, True, True, True, False]
    return study.folder


@pytest.fixture
def study_directory(session_study_directory, tmp_path):
    """A private copy of a study with the cases d (DICOM), a, b and c, and one that failed."""
    return shutil.copytree(session_study_directory, tmp_path / "study")


@pytest.fixture(scope="session")
def browser():
    """Headless Chromium."""
    from selenium import webdriver

    chromium_path, driver_path = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium_path and driver_path):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium_path
    for flag in CHROMIUM_FLAGS.split():
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as browser:
        yield browser
