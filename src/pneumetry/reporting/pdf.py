"""The PDF renderer: a report on two A4 pages. Lengths are in points."""

import io
from typing import Any
from xml.sax.saxutils import escape

from reportlab import rl_config
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import (
    Flowable,
    Image,
    KeepInFrame,
    PageBreak,
    Paragraph,
    SimpleDocTemplate,
    Table,
)

from pneumetry.reporting import blocks
from pneumetry.reporting.blocks import PAGE_COLUMN_COUNT, ReportSection
from pneumetry.reporting.formatting import DISCLAIMER, REPORT_TITLE
from pneumetry.reporting.images import build_color_bar, encode_jpeg, flatten_slice_image
from pneumetry.reporting.pdf_drawings import (
    NOTE_COLOR,
    RULE_COLOR,
    RULE_WIDTH,
    draw_line_chart,
    draw_lobe_diagram,
)
from pneumetry.reporting.pdf_fonts import (
    BOLD_FONT,
    REGULAR_FONT,
    register_pdf_fonts,
    to_font_markup,
)
from pneumetry.reporting.slices import ReportView, SliceRenderer

# Store images as binary streams: ASCII85 encoding would double the rendering time.
rl_config.useA85 = False

_PAGE_WIDTH, _PAGE_HEIGHT = A4
_MARGIN = 42
_BOTTOM_MARGIN = 50
#: ReportLab pads the frame of a page by this much on every side.
_FRAME_PADDING = 6
_CONTENT_LEFT = _MARGIN + _FRAME_PADDING
_CONTENT_WIDTH = _PAGE_WIDTH - 2 * _CONTENT_LEFT
_CONTENT_HEIGHT = _PAGE_HEIGHT - 110
#: The distance from the bottom of the page to the disclaimer's baseline, the top of the identity,
#: and the page number's baseline.
_DISCLAIMER_Y = 36
_IDENTITY_TOP_Y = 33
_PAGE_NUMBER_Y = 26
_PAGE_NUMBER_WIDTH = 50
_SECTION_GAP = 10
_GRID_GAP = 6
_MAX_IMAGE_HEIGHT = 160
#: The longest side of a slice image, in pixels.
_IMAGE_PX = 440
_TABLE_FONT_SIZE = 7.5
#: The width that is added to the widest cell of a column.
_TABLE_COLUMN_PADDING = 4
#: In a table with more columns, each word of a column's title gets a line.
_MAX_UNWRAPPED_COLUMN_COUNT = 4

_BODY_STYLE = ParagraphStyle("body", fontName=REGULAR_FONT, fontSize=8.5, leading=11.5)
_NOTE_STYLE = ParagraphStyle("note", _BODY_STYLE, fontSize=7, leading=9.5, textColor=NOTE_COLOR)
_HEADING_STYLE = ParagraphStyle(
    "heading", _BODY_STYLE, fontName=BOLD_FONT, fontSize=10, spaceBefore=10, spaceAfter=4
)
_TITLE_STYLE = ParagraphStyle("title", _HEADING_STYLE, fontSize=15, leading=19, spaceBefore=0)
_CARD_STYLE = ParagraphStyle("card", _HEADING_STYLE, fontSize=10.5, leading=13, spaceBefore=0)
_WARNING_STYLE = ParagraphStyle(
    "warning", _BODY_STYLE, backColor="#fff6e0", borderPadding=2, spaceBefore=4, spaceAfter=4
)
_SUMMARY_STYLE = ParagraphStyle(
    "summary", _BODY_STYLE, fontSize=9.5, leading=13.5, spaceBefore=4, spaceAfter=6
)
_ALL_CELLS = ((0, 0), (-1, -1))
_GRID_STYLE = [
    ("VALIGN", *_ALL_CELLS, "TOP"),
    ("LEFTPADDING", *_ALL_CELLS, 0),
    ("RIGHTPADDING", *_ALL_CELLS, _GRID_GAP),
]
_TABLE_STYLE = [
    ("FONT", *_ALL_CELLS, REGULAR_FONT, _TABLE_FONT_SIZE, _TABLE_FONT_SIZE + 1.5),
    ("FONT", (0, 0), (-1, 0), BOLD_FONT, _TABLE_FONT_SIZE - 1, _TABLE_FONT_SIZE),
    ("ALIGN", (1, 0), (-1, -1), "RIGHT"),
    ("LINEBELOW", *_ALL_CELLS, RULE_WIDTH, RULE_COLOR),
    *((f"{side}PADDING", *_ALL_CELLS, 1.5) for side in ("TOP", "BOTTOM", "LEFT", "RIGHT")),
]


def render_pdf_report(
    renderer: SliceRenderer,
    sections: list[ReportSection],
    identity: dict[str, str],
    title: str = REPORT_TITLE,
) -> bytes:
    """Return a PDF with the primary sections on page 1, and the other printable ones on page 2.

    `identity` is printed below `title` and in each footer. Content shrinks to fit its page.
    """
    register_pdf_fonts()
    identity_text = " \u00a0 ".join(f"{label}: {value}" for label, value in identity.items())

    def draw_footer(canvas: Canvas, document: SimpleDocTemplate) -> None:
        canvas.setFont(REGULAR_FONT, _NOTE_STYLE.fontSize)
        canvas.drawString(_CONTENT_LEFT, _DISCLAIMER_Y, DISCLAIMER)
        paragraph = _build_paragraph(identity_text, _NOTE_STYLE)
        _, height = paragraph.wrap(_CONTENT_WIDTH - _PAGE_NUMBER_WIDTH, _IDENTITY_TOP_Y)
        paragraph.drawOn(canvas, _CONTENT_LEFT, _IDENTITY_TOP_Y - height)
        page_label = f"Page {document.page} of 2"
        canvas.drawRightString(_PAGE_WIDTH - _CONTENT_LEFT, _PAGE_NUMBER_Y, page_label)

    first_page = [
        _build_paragraph(title, _TITLE_STYLE),
        _build_paragraph(identity_text, _BODY_STYLE),
        *_build_section_rows([section for section in sections if section.is_primary], renderer),
    ]
    second_page = _build_section_rows(
        [section for section in sections if not section.is_primary], renderer
    )
    buffer = io.BytesIO()
    document = SimpleDocTemplate(
        buffer,
        pagesize=A4,
        leftMargin=_MARGIN,
        rightMargin=_MARGIN,
        topMargin=_MARGIN,
        bottomMargin=_BOTTOM_MARGIN,
        title=title,
        author="pneumetry",
        invariant=True,  # Omit the creation date.
    )
    story = [
        KeepInFrame(_CONTENT_WIDTH, _CONTENT_HEIGHT, first_page),
        PageBreak(),
        KeepInFrame(_CONTENT_WIDTH, _CONTENT_HEIGHT, second_page),
    ]
    document.build(story, onFirstPage=draw_footer, onLaterPages=draw_footer)
    return buffer.getvalue()


def _build_section_rows(sections: list[ReportSection], renderer: SliceRenderer) -> list[Table]:
    """Lay out the printable `sections` in order, starting a new row whenever one does not fit."""
    rows: list[list[ReportSection]] = [[]]
    for section in sections:
        if not section.is_printable:
            continue
        if sum(other.column_span for other in rows[-1]) + section.column_span > PAGE_COLUMN_COUNT:
            rows.append([])
        rows[-1].append(section)
    tables = []
    for row in rows:
        widths = [_CONTENT_WIDTH * section.column_span / PAGE_COLUMN_COUNT for section in row]
        cells = [
            _render_section(section, renderer, width - _SECTION_GAP)
            for section, width in zip(row, widths, strict=True)
        ]
        tables.append(Table([cells], widths, style=_GRID_STYLE, hAlign="LEFT"))
    return tables


def _render_section(
    section: ReportSection, renderer: SliceRenderer, width: float
) -> list[Flowable]:
    flowables = [_build_paragraph(section.title, _HEADING_STYLE)] if section.title else []
    for block in section.blocks:
        flowables += _render_block(block, renderer, width)
    return flowables


def _render_block(
    block: blocks.ReportBlock, renderer: SliceRenderer, width: float
) -> list[Flowable]:
    match block:
        case blocks.CardsBlock(values):
            cards = [
                [_build_paragraph(label, _NOTE_STYLE), _build_paragraph(value, _CARD_STYLE)]
                for label, value in values.items()
            ]
            return [_build_grid(cards, len(cards), width)]
        case blocks.KeyValueBlock(lines):
            return [_build_paragraph(f"{label}: {text}", _NOTE_STYLE) for label, text in lines]
        case blocks.NoteBlock(text):
            return [_build_paragraph(text, _NOTE_STYLE)]
        case blocks.WarningsBlock(messages):
            return [_build_paragraph(message, _WARNING_STYLE) for message in messages]
        case blocks.TableBlock(header, rows):
            return [_build_table(header, rows, width)]
        case blocks.PlotBlock(chart, x_label, y_label):
            axis_note = _build_paragraph(f"Up: {y_label}. Across: {x_label}.", _NOTE_STYLE)
            return [draw_line_chart(chart, width), axis_note]
        case blocks.GalleryBlock(views, column_count):
            cells = [
                _render_figure(view, renderer, width / column_count - _GRID_GAP)
                for view in views
                if view.is_printable
            ]
            return [_build_grid(cells, column_count, width), _build_gallery_legend(block)]
        case blocks.SummaryBlock(text):
            return [_build_paragraph(text, _SUMMARY_STYLE)]
        case blocks.DiagramBlock(shapes):
            return [draw_lobe_diagram(shapes, width, _MAX_IMAGE_HEIGHT)]
        case blocks.SliceStackBlock():
            return []


def _build_paragraph(text: str, style: ParagraphStyle) -> Paragraph:
    return Paragraph(to_font_markup(text), style)


def _build_table(header: list[str], rows: list[list[str]], width: float) -> Table:
    """Return a table whose columns share `width` in proportion to their widest cells."""
    if len(header) > _MAX_UNWRAPPED_COLUMN_COUNT:
        header = [title.replace(" ", "\n") for title in header]
    min_widths = [
        _TABLE_COLUMN_PADDING + max(map(_measure_cell_width, column))
        for column in zip(header, *rows, strict=True)
    ]
    column_widths = [min_width * width / sum(min_widths) for min_width in min_widths]
    return Table([header, *rows], column_widths, style=_TABLE_STYLE, spaceAfter=8)


def _measure_cell_width(cell: str) -> float:
    lines = cell.split("\n")
    return max(pdfmetrics.stringWidth(line, BOLD_FONT, _TABLE_FONT_SIZE) for line in lines)


def _build_grid(cells: list[Any], column_count: int, width: float) -> Table:
    """Arrange `cells` in rows of `column_count`, and pad the last row with empty cells."""
    cells = cells + [""] * (-len(cells) % column_count)
    rows = [cells[start : start + column_count] for start in range(0, len(cells), column_count)]
    return Table(rows, width / column_count, style=_GRID_STYLE, hAlign="LEFT")


def _render_figure(view: ReportView, renderer: SliceRenderer, max_width: float) -> list[Flowable]:
    """Return the image of `view` and its caption."""
    pixels = flatten_slice_image(renderer.render_view(view, _IMAGE_PX))
    height_px, width_px = pixels.shape[:2]
    scale = min(max_width / width_px, _MAX_IMAGE_HEIGHT / height_px)
    jpeg = io.BytesIO(encode_jpeg(pixels))
    image = Image(jpeg, width_px * scale, height_px * scale, hAlign="LEFT")
    return [image, _build_paragraph(view.caption, _NOTE_STYLE)]


def _build_gallery_legend(gallery: blocks.GalleryBlock) -> Paragraph:
    # Non-breaking spaces keep each entry on one line.
    markup = " ".join(
        f"{_format_swatch(color)}&nbsp;{escape(label).replace(' ', '&nbsp;')}"
        for label, color in gallery.legend.items()
    )
    if (kind := gallery.color_scale) and kind.window:
        low, high = kind.window
        color_bar = "".join(map(_format_swatch, build_color_bar(kind)))
        markup += f" &nbsp; {low}&nbsp;{color_bar}&nbsp;{high}&nbsp;{escape(kind.unit)}"
    return Paragraph(markup, _NOTE_STYLE)


def _format_swatch(color: str) -> str:
    return f'<font color="{color}">■</font>'
