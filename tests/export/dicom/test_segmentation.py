"""The DICOM SEG, read back with pydicom and with pneumetry."""

import numpy as np
import pydicom
import pytest
from file_helpers import UID_ROOT, extract_slab, make_slice_datasets, write_dicom_datasets
from pytest import approx

from pneumetry import LabelMap, analyze, correct
from pneumetry.export.dicom.segments import list_segments
from pneumetry.imaging.grid import LPS_TO_RAS
from pneumetry.io.masks import read_mask


def test_seg_frames_equal_masks_at_their_positions(export_series, series_name):
    result, directory = export_series(series_name)
    seg = pydicom.dcmread(directory / "dicom/seg.dcm")
    grid = result.image.grid
    expected_masks = [
        result.layers[kind.name].array == structure.code
        for kind, structure in list_segments(result)
    ]
    actual_masks = np.zeros((len(expected_masks), *grid.shape), bool)
    for frame, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        position = frame.PlanePositionSequence[0].ImagePositionPatient
        voxel_index = np.linalg.solve(LPS_TO_RAS @ grid.affine, [*map(float, position), 1])[:3]
        slice_index = round(voxel_index[2])
        assert voxel_index == approx((0, 0, slice_index), abs=0.01)
        segment_number = frame.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        actual_masks[segment_number - 1, :, :, slice_index] = pixels.T
    np.testing.assert_array_equal(actual_masks, expected_masks)
    labels = [segment.SegmentLabel for segment in seg.SegmentSequence]
    assert labels[:4] == ["Left lung", "Right lung", "Ground glass", "Consolidation"]
    assert (seg.SegmentationType, seg.StudyInstanceUID) == ("BINARY", UID_ROOT)
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == f"{UID_ROOT}.1"


def test_seg_round_trips_through_read_mask(export_series, series_name):
    result, directory = export_series(series_name)
    for name, layer in result.layers.items():
        mask = read_mask(directory / "dicom/seg.dcm", result.image, name)
        np.testing.assert_array_equal(mask, layer.axial)


def test_seg_frames_reference_source_image_at_their_position(export_series):
    result, directory = export_series("plain")
    positions_by_uid = {image.uid: image.position for image in result.image.identity.images}
    for frame in pydicom.dcmread(directory / "dicom/seg.dcm").PerFrameFunctionalGroupsSequence:
        uid = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        position = list(map(float, frame.PlanePositionSequence[0].ImagePositionPatient))
        assert position == approx(positions_by_uid[uid], abs=0.01)


@pytest.mark.filterwarnings("ignore::UserWarning")  # pydicom warns of the UID's leading zero.
def test_seg_describes_provenance_and_keeps_nonconformant_frame_of_reference(phantom, tmp_path):
    slab = extract_slab(phantom.scan, 26, 28)
    datasets = make_slice_datasets(slab, FrameOfReferenceUID="1.2.03")
    lungs = LabelMap.from_array(phantom.lungs.array[:, :, 26:28], slab.grid.affine)
    automatic = analyze(
        write_dicom_datasets(tmp_path / "in", datasets), lungs=lungs, method="threshold"
    )
    corrected = correct(automatic, lesions=LabelMap(np.zeros_like(lungs.axial), lungs.grid))
    for result, expected_lesion_provenance in (
        (automatic, ("AUTOMATIC", "Thresholded by HU")),
        (corrected, ("SEMIAUTOMATIC", "Thresholded by HU; corrected by a person")),
    ):
        seg = pydicom.dcmread(result.save(tmp_path / "out", export="dicom") / "dicom/seg.dcm")
        provenances = [
            (segment.SegmentAlgorithmType, segment.SegmentDescription)
            for segment in seg.SegmentSequence
        ]
        assert provenances[1:3] == [("MANUAL", "Given as a mask"), expected_lesion_provenance]
        assert seg.FrameOfReferenceUID == "1.2.03"
