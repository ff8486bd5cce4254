"""A result's layers as one binary DICOM Segmentation (SEG).

Two optimizations rely on undocumented behaviour, and are the reason for the upper bounds on
highdicom and pydicom in `pyproject.toml`. The documented API takes about five times as long, and
requires a full-size mask for each segment. Run `tests/export` before raising either bound.

- highdicom: `Segmentation` lays out placeholder frames, whose `Rows`, `Columns` and `PixelData` are
  replaced afterwards. It must not derive any other attribute from the size of a frame. The
  `DerivationImageSequence` of a frame must depend on its position only.
- pydicom: after `set_original_encoding`, the writer must copy the bytes of a `RawDataElement`
  without parsing them, although the dataset was not read from a file.
"""

import io
import struct
from collections.abc import Iterator
from itertools import islice
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.charset import convert_encodings
from pydicom.dataelem import DataElement, RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element
from pydicom.tag import ItemTag, Tag

from pneumetry.export.dicom.segments import build_segment_description, list_segments
from pneumetry.export.dicom.source_datasets import (
    compute_plane_spacing_mm,
    copy_dataset,
    make_series_arguments,
    to_decimal_string,
    to_decimal_strings,
)
from pneumetry.export.kinds import require_frame_of_reference
from pneumetry.imaging.grid import LPS_TO_RAS
from pneumetry.imaging.volumes import Scan
from pneumetry.reporting.formatting import SHORT_DISCLAIMER
from pneumetry.results.result_data import ResultData

#: A placeholder frame is one row, whose pixels are the bits of a little-endian mask ID.
_MASK_ID_DTYPE = np.dtype("<u4")
_MASK_ID_BIT_COUNT = 8 * _MASK_ID_DTYPE.itemsize
#: This many frames of one bit per pixel end on a byte boundary, whatever their size.
_FRAMES_PER_BATCH = 8


def build_dicom_segmentation(result: ResultData, sources: list[Dataset]) -> hd.seg.Segmentation:
    """Return a SEG with a segment per structure, and a frame for each slice that contains it.

    `sources` are the headers from `build_source_datasets`.
    """
    scan = result.image
    segments = list_segments(result)
    planes_by_layer = {name: layer.array.T for name, layer in result.layers.items()}

    def compute_mask(mask_id: int) -> np.ndarray:
        slice_index, segment_index = divmod(mask_id - 1, len(segments))
        kind, structure = segments[segment_index]
        return planes_by_layer[kind.name][slice_index] == structure.code

    # A full-size mask for each segment would take gigabytes. So highdicom lays out placeholders
    # that each hold the ID of one 2D mask, or 0 if it is empty, and the masks replace them later.
    slice_order, source_arguments = _plan_frames(scan, sources)
    mask_ids = 1 + slice_order[:, None] * len(segments) + np.arange(len(segments))
    mask_ids *= [[compute_mask(mask_id).any() for mask_id in row] for row in mask_ids.tolist()]
    placeholders = mask_ids[:, None, None] >> np.arange(_MASK_ID_BIT_COUNT)[:, None] & 1
    plane_spacing_mm = to_decimal_string(compute_plane_spacing_mm(scan))
    segmentation = hd.seg.Segmentation(
        pixel_array=placeholders.astype(bool),
        segmentation_type="BINARY",
        segment_descriptions=[
            build_segment_description(number, kind, structure, result.origins[kind.name])
            for number, (kind, structure) in enumerate(segments, 1)
        ],
        device_serial_number="0",
        content_label="PNEUMETRY",
        content_description=SHORT_DISCLAIMER,
        pixel_measures=hd.PixelMeasuresSequence(
            pixel_spacing=to_decimal_strings(scan.grid.spacing_mm[1::-1]),
            slice_thickness=plane_spacing_mm,
            spacing_between_slices=plane_spacing_mm,
        ),
        **source_arguments,
        **make_series_arguments("masks"),
    )
    frame_mask_ids = np.frombuffer(segmentation.PixelData, _MASK_ID_DTYPE).tolist()
    segmentation.Columns, segmentation.Rows = scan.grid.shape[:2]
    segmentation.add_new("PixelData", "OB", _pack_frames(map(compute_mask, frame_mask_ids)))
    _encode_functional_groups(segmentation)
    has_overlap = result.lesions.axial.any() or result.lobes
    segmentation.SegmentsOverlap = "YES" if has_overlap else "UNDEFINED"
    return segmentation


def _plan_frames(scan: Scan, sources: list[Dataset]) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the order of the scan's slices, and highdicom's keywords that position them.

    If the slices coincide with the source's images or frames, each references its source.
    Otherwise, they are positioned in the frame of reference.
    """
    placeholder_sources = [copy_dataset(source, ("Rows", "Columns")) for source in sources]
    for source in placeholder_sources:
        source.Rows, source.Columns = 1, _MASK_ID_BIT_COUNT
    arguments: dict[str, Any] = {"source_images": placeholder_sources}
    slice_order = np.arange(scan.grid.shape[2])
    is_on_source_planes = not scan.acquisition.is_resampled
    if "NumberOfFrames" in sources[0]:
        arguments["source_images"] = placeholder_sources[:1]
        arguments["further_source_images"] = placeholder_sources[1:] or None
        frame_indices = [image.frame for image in scan.identity.images]
        if is_on_source_planes and sorted(frame_indices) == list(range(sources[0].NumberOfFrames)):
            return np.argsort(frame_indices), arguments
    elif is_on_source_planes:
        return slice_order, arguments
    require_frame_of_reference(scan)
    affine = LPS_TO_RAS @ scan.grid.affine
    positions = ((affine @ (0, 0, slice_index, 1))[:3] for slice_index in slice_order)
    arguments["plane_positions"] = [
        hd.PlanePositionSequence("PATIENT", to_decimal_strings(position)) for position in positions
    ]
    return slice_order, arguments


def _pack_frames(masks: Iterator[np.ndarray]) -> io.BytesIO:
    """Return `masks` as PixelData of one bit per pixel. pydicom writes a buffer without a copy."""
    buffer = io.BytesIO()
    while batch := list(islice(masks, _FRAMES_PER_BATCH)):
        buffer.write(np.packbits(batch, bitorder="little").data)
    if buffer.tell() % 2:  # A DICOM value has an even length.
        buffer.write(b"\0")
    buffer.seek(0)
    return buffer


def _encode_functional_groups(segmentation: Dataset) -> None:
    """Replace the PerFrameFunctionalGroupsSequence by its encoding, reusing repeated groups.

    pydicom would encode each group again for each frame, which takes most of the writing time.
    """
    encoded_groups: dict[tuple, bytes] = {}
    items = bytearray()
    for frame_index, frame in enumerate(segmentation.PerFrameFunctionalGroupsSequence):
        position = tuple(frame.PlanePositionSequence[0].ImagePositionPatient)
        segment_number = frame.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        # The value that determines each shared group. Any other group is unique to its frame.
        determinants = {
            "DerivationImageSequence": position,
            "PlanePositionSequence": position,
            "SegmentIdentificationSequence": segment_number,
        }
        item = b""
        for group in frame:
            cache_key = (group.tag, determinants.get(group.keyword, frame_index))
            if cache_key not in encoded_groups:
                encoded_groups[cache_key] = _encode_element(group)
            item += encoded_groups[cache_key]
        items += struct.pack("<HHI", ItemTag.group, ItemTag.element, len(item)) + item
    tag = Tag("PerFrameFunctionalGroupsSequence")
    segmentation[tag] = RawDataElement(
        tag,
        VR="SQ",
        length=len(items),
        value=bytes(items),
        value_tell=0,
        is_implicit_VR=False,
        is_little_endian=True,
    )
    segmentation.set_original_encoding(
        is_implicit_vr=False,
        is_little_endian=True,
        character_encoding=convert_encodings(segmentation.SpecificCharacterSet),
    )


def _encode_element(element: DataElement) -> bytes:
    """Encode `element` as Explicit VR Little Endian."""
    stream = DicomBytesIO()
    stream.is_implicit_VR = False
    stream.is_little_endian = True
    write_data_element(stream, element)
    return stream.getvalue()
