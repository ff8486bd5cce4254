"""The Slicer export, read by other libraries and imported again."""

import shlex

import nrrd
import numpy as np
import pytest
import SimpleITK
from assertions import assert_input_error
from file_helpers import IDENTIFYING_VALUES, extract_slab, make_slice_datasets, write_dicom_datasets
from pytest import approx

from pneumetry import analyze, correct, load_result
from pneumetry.imaging.grid import LPS_TO_RAS
from pneumetry.imaging.structures import CONSOLIDATION

SEGMENTATION_PATH = "slicer/segmentation.seg.nrrd"


@pytest.fixture(scope="module")
def slab_result(phantom, tmp_path_factory):
    datasets = make_slice_datasets(extract_slab(phantom.scan, 24, 28))
    return analyze(write_dicom_datasets(tmp_path_factory.mktemp("in"), datasets))


@pytest.fixture
def result_directory(slab_result, tmp_path):
    return slab_result.save(tmp_path / "out", export="slicer")


def test_itk_reads_scan_and_segments_on_same_grid(slab_result, result_directory):
    ct = SimpleITK.ReadImage(result_directory / "slicer/ct.nrrd")
    segmentation = SimpleITK.ReadImage(result_directory / SEGMENTATION_PATH)
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(ct).T, slab_result.image.hu)
    expected_position = (LPS_TO_RAS @ slab_result.image.grid.affine @ (5, 6, 3, 1))[:3]
    for image in (ct, segmentation):
        assert image.TransformIndexToPhysicalPoint((5, 6, 3)) == approx(expected_position)
    fields = {
        key: segmentation.GetMetaData(f"Segment3_{key}")
        for key in ("Name", "Layer", "LabelValue", "Tags")
    }
    assert fields["Name"] == "Consolidation"
    assert "~SCT^95436008^" in fields["Tags"]
    layer = SimpleITK.GetArrayFromImage(segmentation)[..., int(fields["Layer"])].T
    np.testing.assert_array_equal(
        layer == int(fields["LabelValue"]), slab_result.lesions.array == CONSOLIDATION.code
    )


def test_label_file_has_code_color_and_title(result_directory):
    lines = (result_directory / "slicer/lesions.label").read_text().splitlines()
    assert shlex.split(lines[-1]) == ["2", "213", "94", "0", "1", "1", "1", "Consolidation"]


def test_slicer_export_contains_no_identifier(result_directory):
    content = b"".join(file.read_bytes() for file in result_directory.glob("slicer/*"))
    assert not any(identifier.encode() in content for identifier in IDENTIFYING_VALUES)


def test_segmentation_file_is_accepted_as_every_mask(slab_result, result_directory):
    masks = dict.fromkeys(slab_result.layers, result_directory / SEGMENTATION_PATH)
    assert not correct(slab_result, **masks).edited
    assert analyze(slab_result.image, **masks).measurements == slab_result.measurements


def test_segmentation_modified_in_place_becomes_correction(slab_result, result_directory):
    segmentation_file = result_directory / SEGMENTATION_PATH
    layers, header = nrrd.read(str(segmentation_file))
    layers[1][layers[1] > 0] = CONSOLIDATION.code
    nrrd.write(str(segmentation_file), layers, header)
    modified_content = segmentation_file.read_bytes()

    lungs_file = result_directory / "lungs.nii.gz"
    lungs_file.write_bytes(lungs_file.read_bytes() + bytes(1))
    with assert_input_error("conflicting_mask_edits"):
        load_result(result_directory)
    lungs_file.unlink()

    load_result(result_directory).save(result_directory)
    reloaded = load_result(result_directory)
    assert reloaded.origins["lesions"].kind == "corrected"
    assert reloaded.origins["lungs"].kind == "model"
    expected_ml = slab_result.measurements.both.lesion_ml
    assert reloaded.measurements.both.consolidation_ml == approx(expected_ml)
    backups = [file.read_bytes() for file in result_directory.glob("edits/*.seg.nrrd")]
    assert backups == [modified_content]
