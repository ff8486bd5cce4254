"""Tests of decoding DICOM pixel data."""

import imagecodecs
import numpy as np
import pydicom
import pytest
from file_helpers import (
    FRAME_ENCODERS,
    assert_same_scan,
    assert_scan_refused,
    encode_frames,
    encode_jpeg_2000,
    get_stored_pixels,
    make_enhanced_dataset,
    make_slice_datasets,
    write_dicom_datasets,
    write_encapsulated_datasets,
)
from pydicom import uid
from pydicom.encaps import encapsulate

from pneumetry import read_scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


def make_signed_series(scan, bits_stored):
    """Return datasets whose headers declare signed HU. The caller replaces their pixels."""
    return make_slice_datasets(
        scan, PixelRepresentation=1, RescaleIntercept=0, BitsStored=bits_stored
    )


def encode_twos_complement(dataset, bit_count):
    """Return the HU of `dataset` in the low `bit_count` bits of uint16 values."""
    return (get_stored_pixels(dataset) - np.uint16(1024)) & np.uint16(2**bit_count - 1)


@pytest.mark.parametrize("syntax_suffix", FRAME_ENCODERS)
def test_read_scan_decodes_encapsulated_syntax(slab, tmp_path, syntax_suffix):
    series = make_slice_datasets(slab)
    frames = encode_frames(series, syntax_suffix)
    enhanced_series = [make_enhanced_dataset(make_slice_datasets(slab))]
    write_encapsulated_datasets(tmp_path / "enhanced", enhanced_series, syntax_suffix, frames)
    write_encapsulated_datasets(tmp_path / "classic", series, syntax_suffix, frames)
    assert_same_scan(read_scan(tmp_path / "classic"), slab)
    assert_same_scan(read_scan(tmp_path / "enhanced"), slab)


@pytest.mark.parametrize("bits_stored", [16, 12])
def test_read_scan_extends_sign_of_signed_pixels(slab, tmp_path, bits_stored):
    series = make_signed_series(slab, bits_stored)
    for dataset in series:
        dataset.PixelData = encode_twos_complement(dataset, bits_stored).tobytes()
    assert_same_scan(read_scan(write_dicom_datasets(tmp_path, series)), slab)


@pytest.mark.parametrize(
    ("syntax_suffix", "bits_stored", "stream_bit_count", "encode"),
    [
        ("4.90", 16, 13, lambda plane: encode_jpeg_2000(plane, bitspersample=13)),
        ("4.90", 10, 16, lambda plane: encode_jpeg_2000(plane.view(np.int16))),
        ("4.80", 10, 16, imagecodecs.jpegls_encode),
        ("4.80", 16, 16, lambda plane: imagecodecs.jpegls_encode(plane) + bytes(500)),
    ],
    ids=["unsigned stream", "wider stream", "wider JPEG-LS", "padded stream"],
)
def test_read_scan_prefers_stream_precision_to_bits_stored(
    slab, tmp_path, syntax_suffix, bits_stored, stream_bit_count, encode
):
    series = make_signed_series(slab, bits_stored)
    planes = (encode_twos_complement(dataset, stream_bit_count) for dataset in series)
    frames = [bytes(encode(plane)) for plane in planes]
    write_encapsulated_datasets(tmp_path, series, syntax_suffix, frames)
    assert_same_scan(read_scan(tmp_path), slab)


def pad_pixels_with_zeros(dataset):
    dataset.PixelData += bytes(1024)


def pad_pixels_with_noise(dataset):
    dataset.PixelData += np.random.default_rng(0).bytes(2 * dataset.Rows)


def add_trailing_padding(dataset):
    dataset.DataSetTrailingPadding = bytes(4096)


def add_icon_image(dataset):
    dataset.IconImageSequence = [pydicom.Dataset()]
    dataset.IconImageSequence[0].add_new("PixelData", "OB", bytes(64))


def use_float_pixels(dataset):
    dataset.FloatPixelData = get_stored_pixels(dataset).astype("<f4").tobytes()
    dataset.BitsAllocated = 32
    del dataset.PixelData, dataset.BitsStored


def use_modality_lut(dataset):
    lut = pydicom.Dataset()
    lut.add_new("LUTDescriptor", "US", [4096, 0, 16])
    lut.add_new("LUTData", "OW", np.arange(-1024, 3072).astype("<i2").tobytes())
    dataset.ModalityLUTSequence = [lut]
    del dataset.RescaleSlope, dataset.RescaleIntercept


def use_nonstandard_vrs(dataset):
    dataset.add_new("PixelSpacing", "FD", list(map(float, dataset.PixelSpacing)))
    dataset.add_new("Rows", "IS", str(dataset.Rows))
    dataset.RescaleSlope = [1, 1]


def use_padded_rle_segments(dataset):
    def encode_segment(plane):
        segment = imagecodecs.packbits_encode(plane.astype(np.uint8).tobytes() + bytes(2))
        return segment + bytes(len(segment) % 2)

    pixels = get_stored_pixels(dataset)
    high_segment = encode_segment(pixels >> 8)
    low_segment = encode_segment(pixels)
    header = np.array([2, 64, 64 + len(high_segment), *[0] * 13], "<u4").tobytes()
    dataset.PixelData = encapsulate([header + high_segment + low_segment])
    dataset.file_meta.TransferSyntaxUID = uid.RLELossless


@pytest.mark.parametrize(
    "modify_dataset",
    [
        pad_pixels_with_zeros,
        pad_pixels_with_noise,
        add_trailing_padding,
        add_icon_image,
        use_float_pixels,
        use_modality_lut,
        use_nonstandard_vrs,
        use_padded_rle_segments,
    ],
)
def test_read_scan_accepts_encoding_that_pydicom_accepts(slab, tmp_path, modify_dataset):
    series = make_slice_datasets(slab)
    for dataset in series:
        modify_dataset(dataset)
    assert_same_scan(read_scan(write_dicom_datasets(tmp_path, series)), slab)


def test_read_scan_accepts_uncompressed_pixels_with_rle_syntax(slab, tmp_path):
    for path in write_dicom_datasets(tmp_path, make_slice_datasets(slab)).iterdir():
        path.write_bytes(path.read_bytes().replace(b"10008.1.2.1\0", b"10008.1.2.5\0"))
    assert_same_scan(read_scan(tmp_path), slab)


def test_read_scan_rejects_truncated_jpeg_stream(slab, tmp_path):
    series = make_slice_datasets(slab)
    frames = encode_frames(series, "4.70")
    frames[4] = frames[4][:5000]
    write_encapsulated_datasets(tmp_path, series, "4.70", frames)
    assert "(IM0004)" in assert_scan_refused(tmp_path, "corrupt_dicom_pixels")
