"""The composition of a comparison's report, and writing it as HTML and PDF."""

from collections.abc import Iterator
from pathlib import Path

from pneumetry.export.kinds import EXPORT_FILES
from pneumetry.followup import report_tables
from pneumetry.followup.change_data import ChangeData
from pneumetry.followup.record import ChangeRecord
from pneumetry.followup.report_images import ChangeImages
from pneumetry.reporting.blocks import PAGE_COLUMN_COUNT, NoteBlock, ReportSection
from pneumetry.reporting.formatting import (
    PIXEL_HASH_LENGTH,
    SHORT_HASH_LENGTH,
    format_number,
    format_patient_identity,
    format_signed_number,
)
from pneumetry.reporting.html import render_html_report
from pneumetry.reporting.sections import build_findings_section, build_provenance_section
from pneumetry.results.record import Record

_MAX_FOCUS_COUNT = 12


def write_change_reports(
    change: ChangeData, output_directory: Path, *, identify: bool, include_pdf: bool
) -> None:
    """Write `report.html` and, if `include_pdf`, `report.pdf`. `identify` prints the patient."""
    images = ChangeImages(change)
    key_images, level_images = images.build_sections()
    findings, *summary_tables = iter_change_summary_sections(change)
    sections = [findings, key_images, *summary_tables, level_images, *_iter_detail_sections(change)]
    identity = _format_identity(change, identify=identify)
    title = f"{'Recruitment' if change.recruitment else 'Follow-up'} on chest CT"
    html = render_html_report(images.later_renderer, sections, identity, title)
    (output_directory / "report.html").write_text(html, "utf-8")
    if include_pdf:
        from pneumetry.reporting.pdf import render_pdf_report

        pdf = render_pdf_report(images.later_renderer, sections, identity, title)
        (output_directory / EXPORT_FILES["pdf"]).write_bytes(pdf)


def iter_change_summary_sections(change: ChangeRecord) -> Iterator[ReportSection]:
    """Yield the findings and the main tables, which require no voxels."""
    messages = [warning.message for warning in change.warnings]
    if change.before.edited or change.after.edited:
        messages.insert(0, "Masks that a reader corrected are used.")
    yield build_findings_section(change.summary, _format_cards(change), messages)
    if change.recruitment:
        table = report_tables.build_recruitment_table(change.recruitment)
        note = NoteBlock(
            "Recruited tissue is non-aerated tissue before, less that after. Its percentage is of "
            "that lung's tissue before; a band's is of both lungs'."
        )
        yield ReportSection(
            "recruitment", "Recruitment", [table, note], PAGE_COLUMN_COUNT, is_primary=True
        )
    table = report_tables.build_totals_table(change.measurements)
    yield ReportSection("totals", "Change in the totals", [table], is_primary=True)
    if not (change.registration.failure or change.recruitment):
        table = report_tables.build_change_map_table(change.measurements)
        note = NoteBlock(
            f"Up to {format_number(change.noise_ml)} mL can seem new or resolved when nothing has "
            "changed. Volumes and percentages are of the later scan."
        )
        yield ReportSection("voxels", "What became of the lesions", [table, note], is_primary=True)


def _format_identity(change: ChangeData, *, identify: bool) -> dict[str, str]:
    hashes = (visit.sha256[:SHORT_HASH_LENGTH] for visit in (change.before, change.after))
    identity = {"Scans": " and ".join(hashes)}
    if identify:
        before, after = (
            format_patient_identity(result.image.identity.patient) for result in change.results
        )
        identity |= after | {"Study date": f"{before['Study date']} and {after['Study date']}"}
    return identity


def _format_cards(change: ChangeRecord) -> dict[str, str]:
    both = change.measurements.both
    before_percent = format_number(both.before_lesion_percent, 1)
    after_percent = format_number(both.after_lesion_percent, 1)
    involvement = f"{before_percent} to {after_percent}%"
    if recruitment := change.recruitment:
        return {
            "Recruited": f"{format_number(recruitment.percent, 1)}%",
            "Gas": f"{format_signed_number(recruitment.gas_ml_change)} mL",
            "Overinflated": f"{format_signed_number(recruitment.overinflated_ml_change)} mL",
            "Involvement": involvement,
        }
    cards = {"Lesions": change.verdict, "Involvement": involvement}
    if not change.registration.failure:
        cards["New"] = f"{format_number(both.new_ml)} mL"
        cards["Resolved"] = f"{format_number(both.resolved_ml)} mL"
    if change.lobar_score_change is not None:
        cards["Lobar score"] = f"{change.before.lobar_score} to {change.after.lobar_score}"
    return cards


def _iter_detail_sections(change: ChangeData) -> Iterator[ReportSection]:
    if change.lobes:
        yield ReportSection("lobes", "By lobe", [report_tables.build_lobe_table(change.lobes)])
    table = report_tables.build_aeration_table(change.measurements)
    yield ReportSection("aeration", "Change in aeration", [table])
    if change.foci:
        table = report_tables.build_focus_table(change.foci[:_MAX_FOCUS_COUNT])
        note = NoteBlock(
            f"{len(table.rows)} of {len(change.foci)}. Images are the later scan's, but for foci "
            "that have resolved."
        )
        yield ReportSection(
            "focus-courses", "Foci, largest first", [table, note], PAGE_COLUMN_COUNT
        )
    yield build_provenance_section(_format_provenance(change))


def _format_provenance(change: ChangeData) -> list[tuple[str, str]]:
    quality = change.registration
    registration = (
        f"Lung Dice {quality.lung_dice:.3f}, lobe Dice {format_number(quality.lobe_dice, 3)}, "
        f"correlation of the vessels {format_number(quality.vessel_correlation, 2)}, "
        f"folded {quality.folded_percent:.2f}%"
    )
    earlier, later = change.results
    return [
        ("Registration", registration),
        ("Before", _describe_result(earlier)),
        ("After", _describe_result(later)),
        ("Software", f"pneumetry {change.versions['pneumetry']}"),
    ]


def _describe_result(record: Record) -> str:
    text = f"Pixel hash {record.scan.sha256[:PIXEL_HASH_LENGTH]}, method {record.method.name}"
    warning_names = ", ".join(warning.code.replace("_", " ") for warning in record.warnings)
    return f"{text}. Its own report warns of: {warning_names}" if warning_names else text
