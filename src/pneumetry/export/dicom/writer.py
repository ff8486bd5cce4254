"""Writing the `dicom` directory of a result."""

import warnings
from pathlib import Path

import highdicom as hd
from pydicom import Dataset
from pydicom.uid import EncapsulatedPDFStorage

from pneumetry.errors import InputError
from pneumetry.export.dicom.secondary_capture import iter_overlay_captures
from pneumetry.export.dicom.segmentation import build_dicom_segmentation
from pneumetry.export.dicom.source_datasets import (
    build_source_datasets,
    copy_source_attributes,
    make_series_arguments,
)
from pneumetry.export.dicom.structured_report import build_measurement_report
from pneumetry.imaging.threads import open_background_executor
from pneumetry.imaging.volumes import Scan
from pneumetry.io.integrity import is_corruption_error
from pneumetry.reporting.formatting import REPORT_TITLE
from pneumetry.reporting.slices import SliceRenderer


def write_dicom_export(renderer: SliceRenderer, pdf: bytes, output_directory: Path) -> None:
    """Create `output_directory`, with the SEG, SR, overlays and `pdf` of `renderer.result`."""
    result = renderer.result
    output_directory.mkdir(mode=0o700)  # Windows restricts a directory only when it is created.
    (output_directory / "overlay").mkdir()
    # The libraries' warnings quote header values, which may identify the patient.
    with warnings.catch_warnings(action="ignore"):
        sources = _read_source_datasets(result.image)

        def save_dataset(dataset: Dataset, relative_path: str) -> None:
            copy_source_attributes(dataset, sources[0], result.image)
            dataset.save_as(output_directory / relative_path, enforce_file_format=True)

        def save_overlays() -> None:
            for capture in iter_overlay_captures(renderer, sources[0]):
                save_dataset(capture, f"overlay/{int(capture.InstanceNumber):03}.dcm")

        with open_background_executor() as executor:
            overlays_future = executor.submit(save_overlays)
            segmentation = build_dicom_segmentation(result, sources)
            report = build_measurement_report(result, sources, segmentation)
            save_dataset(segmentation, "seg.dcm")
            save_dataset(report, "sr.dcm")
            save_dataset(_build_pdf_document(pdf, sources[0]), "pdf.dcm")
            overlays_future.result()


def _read_source_datasets(scan: Scan) -> list[Dataset]:
    """Call `build_source_datasets`, and replace a parser's error, which may quote the header."""
    try:
        return build_source_datasets(scan)
    except Exception as error:
        if not is_corruption_error(error):
            raise
        raise InputError(
            "The scan's DICOM headers are corrupt, so an export cannot reference them. Export the "
            "series from its source again, or export only a PDF.",
            code="corrupt_source_headers",
        ) from None


def _build_pdf_document(pdf: bytes, source: Dataset) -> Dataset:
    document = hd.SOPClass(
        study_instance_uid=source.StudyInstanceUID,
        sop_class_uid=EncapsulatedPDFStorage,
        modality="DOC",
        **make_series_arguments("report"),
    )
    document.copy_patient_and_study_information(source)
    document.DocumentTitle = REPORT_TITLE
    document.ConceptNameCodeSequence = []
    document.ConversionType = "WSD"
    document.AcquisitionDateTime = ""
    document.BurnedInAnnotation = "YES"
    document.VerificationFlag = "UNVERIFIED"
    document.MIMETypeOfEncapsulatedDocument = "application/pdf"
    document.EncapsulatedDocument = pdf
    document.EncapsulatedDocumentLength = len(pdf)
    return document
