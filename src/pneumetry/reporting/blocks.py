"""The content model of a report: sections that consist of blocks.

Each renderer (`html`, `pdf` and `text`) draws the block types that its medium supports.
"""

from dataclasses import dataclass, field

from pneumetry.imaging.structures import ScalarMapKind
from pneumetry.reporting.charts import LineChart
from pneumetry.reporting.lobe_diagram import LobeShape
from pneumetry.reporting.slices import ReportView

#: The number of columns in the page grid, which `report.html` repeats in its style sheet.
PAGE_COLUMN_COUNT = 6


@dataclass(frozen=True)
class CardsBlock:
    """A few values by label, in large type."""

    values: dict[str, str]


@dataclass(frozen=True)
class SummaryBlock:
    """The opening sentences, which a reader can copy into another report."""

    text: str


@dataclass(frozen=True)
class DiagramBlock:
    """The lobe diagram."""

    shapes: list[LobeShape]


@dataclass(frozen=True)
class KeyValueBlock:
    """Pairs of a label and a text, in small type."""

    lines: list[tuple[str, str]]


@dataclass(frozen=True)
class NoteBlock:
    """A paragraph in small type."""

    text: str


@dataclass(frozen=True)
class WarningsBlock:
    """A highlighted list of warnings. An empty list is not drawn."""

    messages: list[str]


@dataclass(frozen=True)
class TableBlock:
    """A table of formatted cells. The first cell of each row is its label."""

    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class PlotBlock:
    """A line chart with its axis labels."""

    chart: LineChart
    x_label: str
    y_label: str


@dataclass(frozen=True)
class GalleryBlock:
    """A grid of slice images, with a legend."""

    views: list[ReportView]
    column_count: int
    #: The hex colour of each legend entry, by label.
    legend: dict[str, str] = field(default_factory=dict)
    #: The scalar map whose colour bar is drawn below the images.
    color_scale: ScalarMapKind | None = None
    is_printable: bool = True


@dataclass(frozen=True)
class SliceStackBlock:
    """Axial slices to scroll through, from head to foot. It is omitted from print and PDF."""

    views: list[ReportView]
    #: The index in `views` of the slice that is shown first.
    initial_index: int
    #: The hex colour of each legend entry, by label.
    legend: dict[str, str]


ReportBlock = (
    SummaryBlock
    | DiagramBlock
    | CardsBlock
    | KeyValueBlock
    | NoteBlock
    | WarningsBlock
    | TableBlock
    | PlotBlock
    | GalleryBlock
    | SliceStackBlock
)


@dataclass(frozen=True)
class ReportSection:
    """A titled group of blocks that occupies one cell of the page grid."""

    #: The `id` of its HTML element.
    name: str
    title: str
    blocks: list[ReportBlock]
    #: Its width, out of `PAGE_COLUMN_COUNT`. Consecutive sections share a row until it is full.
    column_span: int = PAGE_COLUMN_COUNT // 2
    #: Whether it is on the first page of the PDF, and its text and table in the terminal output.
    is_primary: bool = False

    @property
    def is_printable(self) -> bool:
        """Whether the section appears in print and in the PDF."""
        return not any(
            isinstance(block, SliceStackBlock)
            or (isinstance(block, GalleryBlock) and not block.is_printable)
            for block in self.blocks
        )
