"""Which of a result's derived files identify the patient."""

import subprocess

from file_helpers import PATIENT_ID
from pacs_helpers import require_programs


def extract_pdf_text(result_directory):
    return subprocess.check_output(["pdftotext", result_directory / "report.pdf", "-"], text=True)


@require_programs("pdftotext")
def test_pdf_has_involvement_and_disclaimer_on_two_pages(export_series):
    result, directory = export_series("plain")
    text = extract_pdf_text(directory)
    assert text.count("\f") <= 2
    assert f"{result.measurements.both.lesion_percent:.1f}%" in text
    assert "not a medical device" in text


@require_programs("pdftotext")
def test_pdf_identifies_patient_only_on_request(export_series, tmp_path):
    result, directory = export_series("plain")
    assert PATIENT_ID not in extract_pdf_text(directory)
    assert PATIENT_ID in extract_pdf_text(result.save(tmp_path, export="pdf", identify=True))
