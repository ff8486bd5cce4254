"""DICOM series of the phantom in several geometries, each analyzed and exported once."""

from functools import cache

import numpy as np
import pytest
from file_helpers import (
    make_enhanced_dataset,
    make_slice_datasets,
    reorient_voxel_array,
    write_dicom_datasets,
)

from pneumetry import Scan, analyze

#: Attributes of the plain series that every exported object has to copy.
COPIED_ATTRIBUTES = {
    "StudyDescription": "Thorax à vide",
    "PatientIdentityRemoved": "YES",
    "DeidentificationMethod": "By hand",
}


def make_plain_series(scan):
    return make_slice_datasets(scan, SpecificCharacterSet="ISO_IR 100", **COPIED_ATTRIBUTES)


def make_tilted_series(scan):
    affine = scan.grid.affine.copy()
    affine[:3, 1] = np.array([0, -np.cos(0.3), np.sin(0.3)]) * 2.5
    return make_slice_datasets(Scan(scan.hu, affine))


def make_coronal_series(scan):
    return make_slice_datasets(Scan(*reorient_voxel_array(scan.hu, scan.grid.affine, (0, 2, 1))))


def make_unevenly_spaced_series(scan):
    datasets = make_slice_datasets(scan)
    return datasets[:30] + datasets[31::2]


def make_enhanced_series(scan):
    return [make_enhanced_dataset(make_slice_datasets(scan)[::-1])]


def make_anonymized_series(scan):
    datasets = make_slice_datasets(scan, PatientName="", PatientID="", StudyDate="")
    for dataset in datasets:
        del dataset.PatientName, dataset.PatientPosition
        del dataset.SliceThickness, dataset.FrameOfReferenceUID
    return datasets


def make_odd_sized_series(scan):
    return make_slice_datasets(Scan(scan.hu[:143, :111], scan.grid.affine))


SERIES_FACTORIES = {
    "plain": make_plain_series,
    "tilted": make_tilted_series,
    "coronal": make_coronal_series,
    "uneven": make_unevenly_spaced_series,
    "enhanced": make_enhanced_series,
    "anonymized": make_anonymized_series,
    "odd_size": make_odd_sized_series,
}


@pytest.fixture(
    params=[
        pytest.param(name, marks=() if name == "plain" else pytest.mark.slow)
        for name in SERIES_FACTORIES
    ]
)
def series_name(request):
    return request.param


@pytest.fixture
def copied_attributes():
    return COPIED_ATTRIBUTES


@pytest.fixture(scope="session")
def export_series(phantom, tmp_path_factory):
    """A function that returns the result of a series, and its directory with PDF and DICOM.

    The series itself is in the sibling directory `in`. Tests must not modify either directory.
    """

    @cache
    def export_named_series(name):
        directory = tmp_path_factory.mktemp(name)
        datasets = SERIES_FACTORIES[name](phantom.scan)
        result = analyze(write_dicom_datasets(directory / "in", datasets))
        return result, result.save(directory / "out", export="pdf,dicom")

    return export_named_series
