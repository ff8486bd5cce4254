"""Fuzz tests: a mutated file gives a scan or an `InputError`, and never another error or a hang."""

import faulthandler
import os
import shutil

import numpy as np
import pytest
from file_helpers import (
    FRAME_ENCODERS,
    encode_frames,
    extract_slab,
    make_enhanced_dataset,
    make_slice_datasets,
    write_dicom_datasets,
    write_encapsulated_datasets,
    write_itk_volume,
)

from pneumetry import InputError, Scan, analyze

pytestmark = pytest.mark.slow

ROUND_COUNT = int(os.environ.get("PNEUMETRY_FUZZ_ROUNDS", "60"))
TIMEOUT_S = 60 + ROUND_COUNT
DICOM_FORMATS = ["dicom", "single file", "enhanced", "zip", "4.70", "4.80", "4.90"]
VOLUME_FORMATS = ["nii", "nii.gz", "nrrd", "mha"]
TOKENS = [b"0", b"-1", b"nan", b"inf", b"1e99", b"99999", b"\\", b"\xff" * 4, b"\0" * 4, b" "]
#: A mutation's offset is below one of these, so that most mutations affect the header.
OFFSET_LIMITS = [350, 1100, 1100, 10**9]
TOKEN_PROBABILITY = 0.5
OVERWRITE_PROBABILITY = 0.85
TRUNCATION_PROBABILITY = 0.08


def write_scan(file_format, scan, directory):
    """Return the path to analyze, and the path of the file to mutate."""
    series = make_slice_datasets(scan)
    if file_format in FRAME_ENCODERS:
        frames = encode_frames(series, file_format)
        write_encapsulated_datasets(directory, series, file_format, frames)
        return directory, directory / "IM0001"
    if file_format == "enhanced":
        series = [make_enhanced_dataset(series)]
    if file_format in ("dicom", "single file", "enhanced"):
        write_dicom_datasets(directory, series[:1] if file_format == "single file" else series)
        return directory, directory / "IM0000"
    path = directory / f"a.{file_format}"
    if file_format == "zip":
        shutil.make_archive(directory / "a", "zip", write_dicom_datasets(directory / "in", series))
    else:
        write_itk_volume(path, scan)
    return path, path


def apply_mutations(data, rng):
    """Overwrite or insert one to three tokens or random bytes, and sometimes truncate."""
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        offset = rng.integers(min(len(data), rng.choice(OFFSET_LIMITS)))
        should_use_token = rng.random() < TOKEN_PROBABILITY
        token = TOKENS[rng.integers(len(TOKENS))] if should_use_token else rng.bytes(1)
        replaced_length = len(token) if rng.random() < OVERWRITE_PROBABILITY else 0
        data[offset : offset + replaced_length] = token
    return data[: rng.integers(len(data))] if rng.random() < TRUNCATION_PROBABILITY else data


@pytest.mark.parametrize("file_format", DICOM_FORMATS + VOLUME_FORMATS)
def test_analyze_accepts_or_refuses_mutated_file(phantom, tmp_path, capfd, file_format):
    slab = extract_slab(phantom.scan, 25, 28)
    scan = Scan(slab.hu[::2, ::2], slab.grid.affine @ np.diag([2, 2, 1, 1]))
    scan_path, mutated_path = write_scan(file_format, scan, tmp_path)
    original_data = mutated_path.read_bytes()
    analyze(scan_path)
    refusal_count = 0
    faulthandler.dump_traceback_later(TIMEOUT_S, exit=True, file=2)
    try:
        for seed in range(ROUND_COUNT):
            mutated_path.write_bytes(apply_mutations(original_data, np.random.default_rng(seed)))
            try:
                analyze(scan_path)
            except InputError:
                refusal_count += 1
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert refusal_count
    assert str(tmp_path) not in capfd.readouterr().err
