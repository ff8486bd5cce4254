"""The HTML renderer, without a browser."""

import re
from types import SimpleNamespace

import jinja2
import pytest

from pneumetry.reporting.blocks import GalleryBlock, NoteBlock, ReportSection
from pneumetry.reporting.html import render_html_report
from pneumetry.reporting.sections import build_report_sections
from pneumetry.reporting.slices import SliceRenderer


@pytest.fixture(scope="module")
def renderer(result):
    return SliceRenderer(result)


def test_render_html_report_draws_every_block(renderer, result):
    sections = build_report_sections(renderer)
    html = render_html_report(renderer, sections, {})
    contents = dict(re.findall(r'<section id="([^"]+)"[^>]*>(.*?)</section>', html, re.DOTALL))
    assert list(contents) == [section.name for section in sections]
    for name, content in contents.items():
        assert re.search("<(table|svg|img|dl|p)[ >]", content), name
    assert f'id="involvement">{result.measurements.both.lesion_percent:.1f}%<' in html
    expected_view_count = 1 + sum(  # The slice stack shows one image at a time.
        len(block.views)
        for section in sections
        for block in section.blocks
        if isinstance(block, GalleryBlock)
    )
    assert html.count('<img class="scan"') == expected_view_count


def test_render_html_report_escapes_values(renderer):
    section = ReportSection("note", "<u>", [NoteBlock("<u>")])
    html = render_html_report(renderer, [section], {"Patient": "<u>"}, title="<u>")
    assert "<u>" not in html
    assert "&lt;u&gt;" in html


def test_render_html_report_raises_for_undefined_attribute(renderer):
    section_without_title = SimpleNamespace(name="a", blocks=[], column_span=6, is_printable=True)
    with pytest.raises(jinja2.UndefinedError, match="title"):
        render_html_report(renderer, [section_without_title], {})
