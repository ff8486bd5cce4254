"""Tests that a bug is never reported as a corrupt file, and of how errors are presented."""

import pytest
from file_helpers import extract_slab, make_slice_datasets, write_dicom_datasets, write_nifti_array

from pneumetry import analyze
from pneumetry.errors import format_error_message, replace_keywords_with_flags


@pytest.mark.parametrize("error_type", [TypeError, ValueError, KeyError, RuntimeError, ImportError])
@pytest.mark.parametrize(
    "patch_target",
    [
        "pneumetry.io.volumes.nifti._select_affines",
        "pneumetry.io.dicom.headers._extract_frames",
        "pneumetry.io.dicom.pixels.convert_to_hu",
        "pydicom.filereader.read_dataset",
        pytest.param("highdicom.seg.Segmentation", marks=pytest.mark.slow),
    ],
)
def test_internal_error_is_not_reported_as_corrupt_file(
    phantom, tmp_path, monkeypatch, patch_target, error_type
):
    slab = extract_slab(phantom.scan, 25, 27)
    if "nifti" in patch_target:
        path = write_nifti_array(tmp_path / "a.nii", slab.hu, slab.grid.affine)
    else:
        path = write_dicom_datasets(tmp_path / "in", make_slice_datasets(slab))

    def raise_error(*_args, **_kwargs):
        raise error_type("Secret")

    monkeypatch.setattr(patch_target, raise_error)
    with pytest.raises(error_type) as raised:
        analyze(path).save(tmp_path / "out", export="dicom")
    message = format_error_message(raised.value)
    assert "internal error" in message
    assert "Secret" not in message


def test_replace_keywords_with_flags_converts_names_and_values():
    message = "`window=(-1350, 150)`, `method='twin'`, `repair_radius_mm=` and `given_lesions=True`"
    expected = "--window -1350 150, --method twin, --repair-radius and --given-lesions"
    assert replace_keywords_with_flags(message) == expected


@pytest.mark.slow
def test_cli_prints_flags_in_error_and_traceback_only_if_verbose(
    run_cli, phantom_directory, tmp_path
):
    arguments = ("analyze", phantom_directory / "a.nii", "-o", tmp_path, "--preset", "ards")
    expected = (
        "Error: --preset requires --method threshold, but the method is unet. Change the method, "
        "or omit the option.\n"
    )
    assert run_cli(*arguments).stderr == expected
    verbose_process = run_cli(*arguments, "--verbose")
    assert verbose_process.returncode == 2
    assert "Traceback" in verbose_process.stderr
