"""The jobs that write a result directory's derived files: reports, tables and exports."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from pneumetry.export.kinds import EXPORT_FILES
from pneumetry.export.slicer import write_slicer_export
from pneumetry.export.tables import build_slice_rows
from pneumetry.io.csv_writer import write_csv
from pneumetry.reporting.formatting import SHORT_HASH_LENGTH, format_patient_identity
from pneumetry.reporting.html import render_html_report
from pneumetry.reporting.sections import build_report_sections
from pneumetry.reporting.slices import SliceRenderer
from pneumetry.results.result_data import ResultData


def list_writer_modules(exports: Collection[str]) -> list[str]:
    """Return the slow imports that saving with `exports` requires, for preloading."""
    modules = ["nibabel", "jinja2"]
    if _should_render_pdf(exports):
        modules.append("pneumetry.reporting.pdf")
    if "dicom" in exports:
        modules.append("pneumetry.export.dicom.writer")
    return modules


def _should_render_pdf(exports: Collection[str]) -> bool:
    return "pdf" in exports or "dicom" in exports


def build_export_jobs(
    result: ResultData,
    output_directory: Path,
    *,
    case_id: str,
    identify: bool,
    exports: Collection[str],
) -> list[Callable[[], object]]:
    """Return jobs that write the derived files. They may run concurrently, slowest first.

    `case_id` is the result's ID in its study, or empty. `identify` prints the patient on the
    reports. The PDF within a DICOM export always names the patient.
    """
    renderer = SliceRenderer(result)
    sections = build_report_sections(renderer)
    pseudonym = {"Case": case_id} if case_id else {"Scan": result.scan.sha256[:SHORT_HASH_LENGTH]}
    full_identity = pseudonym | format_patient_identity(result.image.identity.patient)
    identity = full_identity if identify else pseudonym

    def write_pdf_and_dicom() -> None:
        from pneumetry.reporting.pdf import render_pdf_report

        if "pdf" in exports:
            pdf = render_pdf_report(renderer, sections, identity)
            (output_directory / EXPORT_FILES["pdf"]).write_bytes(pdf)
        if "dicom" in exports:
            from pneumetry.export.dicom.writer import write_dicom_export

            pdf = render_pdf_report(renderer, sections, full_identity)
            write_dicom_export(renderer, pdf, output_directory / "dicom")

    def write_html_report() -> None:
        html = render_html_report(renderer, sections, identity)
        (output_directory / "report.html").write_text(html, "utf-8")

    def write_slice_table() -> None:
        write_csv(output_directory / "slices.csv", build_slice_rows(result.slices))

    jobs: list[Callable[[], object]] = []
    if _should_render_pdf(exports):
        jobs.append(write_pdf_and_dicom)
    if "slicer" in exports:
        jobs.append(partial(write_slicer_export, result, output_directory))
    return [*jobs, write_html_report, write_slice_table]
