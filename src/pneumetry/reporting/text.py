"""The plain-text renderer, for the terminal. No text is interpreted as markup."""

import io
import shutil
import textwrap
from collections.abc import Iterator, Sequence

from pneumetry.reporting.blocks import (
    CardsBlock,
    ReportBlock,
    ReportSection,
    SummaryBlock,
    TableBlock,
    WarningsBlock,
)
from pneumetry.reporting.formatting import DISCLAIMER

#: The definition of a `rich.box.Box` whose only line is a rule below the header.
_HEADER_RULE_BOX = "    \n    \n -- \n    \n    \n    \n    \n    \n"


def render_text_report(sections: list[ReportSection]) -> str:
    """Return the leading table of each primary section, followed by the findings and warnings.

    The findings come last so that they remain on the screen.
    """
    primary_sections = [section for section in sections if section.is_primary]
    tables = (
        render_text_table([block.header[0] or section.title, *block.header[1:]], block.rows)
        for section in primary_sections
        if isinstance(block := section.blocks[0], TableBlock)
    )
    blocks = (block for section in primary_sections for block in section.blocks)
    lines = (line for block in blocks for line in _iter_block_lines(block))
    return "\n".join([*tables, *lines, DISCLAIMER])


def _iter_block_lines(block: ReportBlock) -> Iterator[str]:
    if isinstance(block, SummaryBlock):
        yield textwrap.fill(block.text, shutil.get_terminal_size().columns) + "\n"
    elif isinstance(block, CardsBlock):
        yield from (f"{label}: {value}" for label, value in block.values.items())
    elif isinstance(block, WarningsBlock):
        yield from (f"Warning: {message}" for message in block.messages)


def render_text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a table with ASCII rules. The first column is aligned left, and the others right."""
    from rich.box import Box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=Box(_HEADER_RULE_BOX, ascii=True), pad_edge=False, show_edge=False)
    for column_index, title in enumerate(header):
        table.add_column(title, justify="right" if column_index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    buffer = io.StringIO()
    Console(file=buffer, markup=False, highlight=False, emoji=False).print("", table)
    return buffer.getvalue()
