"""Tests of masks with named segments, as 3D Slicer writes them."""

import nrrd
import numpy as np
from assertions import assert_input_error
from file_helpers import collect_warning_codes

from pneumetry import analyze
from pneumetry.imaging.structures import LESIONS, PLEURA
from pneumetry.io.masks import read_layer_mask, read_lobe_mask, read_lung_mask

LEFT_LUNG_TAGS = "TerminologyEntry:a~SCT^1^Anatomy~SCT^39607008^Lung~SCT^7771000^Left~b~^^~^^|"
LOBE_NAMES = ["LUL", "lung_lower_lobe_left", "Right upper", "middle lobe, right", "RightLowerLobe"]


def write_slicer_segmentation(directory, grid, *layers, tags_by_name=None):
    """Write a `.seg.nrrd`. Each layer is an array, and the names of its labels from 1."""
    directions = list(grid.affine[:3, :3].T)
    if len(layers) > 1:
        directions.insert(0, [np.nan] * 3)
    header = {"space": "RAS", "space origin": grid.affine[:3, 3], "space directions": directions}
    segments = [
        {"Name": name, "Layer": layer_index, "LabelValue": label}
        for layer_index, (_, names) in enumerate(layers)
        for label, name in enumerate(names, 1)
    ]
    for segment_index, fields in enumerate(segments):
        fields["Tags"] = (tags_by_name or {}).get(fields["Name"], "")
        header |= {f"Segment{segment_index}_{key}": value for key, value in fields.items()}
    path = directory / "a.seg.nrrd"
    voxels = np.squeeze([array for array, _ in layers]).astype(np.uint8)
    nrrd.write(str(path), voxels, header, compression_level=1)
    return path


def test_mask_readers_select_segments_by_name_or_concept(phantom, tmp_path):
    scan = phantom.scan
    path = write_slicer_segmentation(
        tmp_path,
        scan.grid,
        (np.array([0, 2, 1])[phantom.lesions.array], ["consolidation left", "GGO"]),
        (phantom.lungs.array, ["Segment_1", "Lung R"]),
        (phantom.lobes.array, LOBE_NAMES),
        tags_by_name={"Segment_1": LEFT_LUNG_TAGS},
    )
    np.testing.assert_array_equal(read_lung_mask(path, scan).axial, phantom.lungs.axial)
    np.testing.assert_array_equal(read_lobe_mask(path, scan).axial, phantom.lobes.axial)
    np.testing.assert_array_equal(read_layer_mask(path, scan, LESIONS), phantom.lesions.axial)
    with assert_input_error("no_segments") as raised:
        read_layer_mask(path, scan, PLEURA)
    assert "effusion" in str(raised.value)


def test_read_lung_mask_assigns_unnamed_segments_by_position(phantom, tmp_path):
    layers = [(phantom.lungs.array == code, [f"Segment_{code}"]) for code in (2, 1)]
    path = write_slicer_segmentation(tmp_path, phantom.scan.grid, *layers)
    np.testing.assert_array_equal(read_lung_mask(path, phantom.scan).axial, phantom.lungs.axial)


def test_read_lung_mask_includes_lesions_of_single_layer_file(phantom, tmp_path):
    labels = np.where(phantom.lesions.array, 3, phantom.lungs.array)
    labels[:3, :3, :3] = 4
    names = ["Left lung", "Right lung", "Ground-glass opacity", "Table"]
    path = write_slicer_segmentation(tmp_path, phantom.scan.grid, (labels, names))
    np.testing.assert_array_equal(read_lung_mask(path, phantom.scan).axial, phantom.lungs.axial)
    result = analyze(phantom.scan, lungs=path, lesions=path, lobes=phantom.lobes)
    np.testing.assert_array_equal(result.lesions.axial, phantom.lesions.axial > 0)
    assert "segments_passed_over" in collect_warning_codes(result)
