"""The plain-text renderer."""

from pneumetry.reporting.formatting import DISCLAIMER
from pneumetry.reporting.sections import build_primary_sections
from pneumetry.reporting.text import render_text_report, render_text_table


def test_render_text_report_puts_findings_after_tables(result):
    text = render_text_report(build_primary_sections(result))
    involvement_line = f"Involvement: {result.measurements.both.lesion_percent:.1f}%"
    assert text.index("Lung volume (mL)") < text.index(involvement_line)
    assert text.endswith(DISCLAIMER)


def test_render_text_table_is_ascii_and_ignores_markup():
    text = render_text_table(["Case", "mL"], [["[bold]a[/bold] :smile:", "12"]])
    assert "[bold]a[/bold] :smile:" in text
    assert text.isascii()
