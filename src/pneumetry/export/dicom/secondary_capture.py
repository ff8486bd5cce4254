"""Axial slices with their overlay as Secondary Capture images, which every DICOM viewer shows."""

import math
from collections.abc import Iterator
from copy import deepcopy

import cv2
import highdicom as hd
import numpy as np
from pydicom import Dataset

from pneumetry.export.dicom.source_datasets import (
    copy_dataset,
    make_series_arguments,
    to_decimal_string,
    to_decimal_strings,
)
from pneumetry.imaging.grid import LPS_TO_RAS
from pneumetry.reporting.formatting import SHORT_DISCLAIMER
from pneumetry.reporting.images import draw_text, flatten_slice_image, parse_hex_as_bgr
from pneumetry.reporting.slices import SliceRenderer

_MAX_SLICE_COUNT = 64
#: The width of a capture, and the longer side of the slice image within it.
_WIDTH_PX = 512
#: The height of the caption above the slice image, and of the disclaimer at the bottom.
_BANNER_HEIGHT_PX = 22
_LEGEND_COLUMN_COUNT = 4
_LEGEND_ROW_HEIGHT_PX = 18
_TEXT_LEFT_PX = 4
#: The distance from the top of a banner or of a legend row to its baseline.
_CAPTION_BASELINE_PX, _FOOTER_BASELINE_PX = 15, 16
_SMALL_FONT_SCALE = 0.44


def iter_overlay_captures(renderer: SliceRenderer, source: Dataset) -> Iterator[Dataset]:
    """Yield a series of captures from head to foot, in the study of the header `source`."""
    template = None
    for number, slice_index in enumerate(renderer.select_axial_indices(_MAX_SLICE_COUNT), 1):
        view = renderer.build_axial_view(slice_index)
        image = renderer.render_view(view, _WIDTH_PX)
        pixels = _add_annotations(flatten_slice_image(image), view.caption, renderer.legend)
        # highdicom is slow to construct an image, so every capture is a copy of one template.
        template = template or _build_template(source, pixels.shape)
        capture = copy_dataset(template, ("SOPInstanceUID", "InstanceNumber", "PixelData"))
        capture.file_meta = deepcopy(template.file_meta)
        capture.SOPInstanceUID = capture.file_meta.MediaStorageSOPInstanceUID = hd.UID()
        capture.InstanceNumber = number
        capture.add_new("PixelData", "OB", cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB).tobytes())
        capture.update(_build_image_plane(renderer, slice_index, image.grayscale.shape))
        yield capture


def _add_annotations(slice_pixels: np.ndarray, caption: str, legend: dict[str, str]) -> np.ndarray:
    """Return a larger BGR image, with `caption` above, and `legend` and the disclaimer below."""
    height, width = slice_pixels.shape[:2]
    legend_height = _LEGEND_ROW_HEIGHT_PX * math.ceil(len(legend) / _LEGEND_COLUMN_COUNT)
    row_padding = (_BANNER_HEIGHT_PX, legend_height + _BANNER_HEIGHT_PX)
    pixels = np.pad(slice_pixels, (row_padding, (0, _WIDTH_PX - width), (0, 0)))
    draw_text(pixels, caption, _TEXT_LEFT_PX, _CAPTION_BASELINE_PX, font_scale=_SMALL_FONT_SCALE)
    first_baseline = _BANNER_HEIGHT_PX + height + _FOOTER_BASELINE_PX
    for entry_index, (label, color) in enumerate(legend.items()):
        row, column = divmod(entry_index, _LEGEND_COLUMN_COUNT)
        x = _TEXT_LEFT_PX + column * (_WIDTH_PX // _LEGEND_COLUMN_COUNT)
        y = first_baseline + row * _LEGEND_ROW_HEIGHT_PX
        draw_text(pixels, label, x, y, parse_hex_as_bgr(color), font_scale=_SMALL_FONT_SCALE)
    draw_text(pixels, SHORT_DISCLAIMER, _TEXT_LEFT_PX, first_baseline + legend_height)
    return pixels


def _build_template(source: Dataset, shape: tuple[int, ...]) -> Dataset:
    """Return a blank capture of `shape`, with the attributes that the whole series shares."""
    template = hd.sc.SCImage.from_ref_dataset(
        ref_dataset=source,
        pixel_array=np.zeros(shape, np.uint8),
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("L", "P"),
        **make_series_arguments("overlay"),
    )
    template.BodyPartExamined = "CHEST"
    template.BurnedInAnnotation = "NO"
    template.FrameOfReferenceUID = source.FrameOfReferenceUID
    template.PositionReferenceIndicator = ""
    return template


def _build_image_plane(
    renderer: SliceRenderer, slice_index: int, image_shape: tuple[int, ...]
) -> Dataset:
    """Return the position of a capture in the patient. `image_shape` excludes the annotations."""
    scan = renderer.result.image
    affine = LPS_TO_RAS @ scan.grid.axial_affine
    crop_start = np.array([extent.start for extent in renderer.crop_box[1:]])
    crop_stop = np.minimum([extent.stop for extent in renderer.crop_box[1:]], scan.axial.shape[1:])
    voxels_per_pixel = (crop_stop - crop_start) / image_shape
    first_pixel_index = crop_start - 0.5 + voxels_per_pixel * (0.5 - _BANNER_HEIGHT_PX, 0.5)
    row_step_mm, column_step_mm = (affine[:3, 1:3] * voxels_per_pixel).T
    spacing_mm = np.linalg.norm([row_step_mm, column_step_mm], axis=1)
    position_mm = (affine @ (slice_index, *first_pixel_index, 1))[:3]
    plane = Dataset()
    plane.ImagePositionPatient = to_decimal_strings(position_mm)
    plane.ImageOrientationPatient = to_decimal_strings(
        [*column_step_mm / spacing_mm[1], *row_step_mm / spacing_mm[0]]
    )
    plane.PixelSpacing = to_decimal_strings(spacing_mm)
    plane.SliceThickness = to_decimal_string(scan.grid.axial_spacing_mm[0])
    return plane
