"""The case list: the table of scans and masks that `batch`, `evaluate` and `train` read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pneumetry.errors import InputError
from pneumetry.io.files import FileSubset
from pneumetry.io.tables import (
    TableRow,
    check_unique_values,
    normalize_name,
    parse_number,
    read_table,
)

PATH_COLUMNS = ("image", "lungs", "lobes", "lesions", "patterns", "effusion")
#: The HU of black and of white, for an 8-bit scan.
WINDOW_COLUMNS = ("window_low", "window_high")
_KNOWN_COLUMNS = (
    *PATH_COLUMNS,
    "lungs_complete",
    *WINDOW_COLUMNS,
    "id",
    "series",
    "group",
    "patient",
    "timepoint",
    "fold",
)
#: A series or fold number is below this. A larger one is left as text, because it may be a UID.
_MAX_INTEGER_CELL = 1e6


@dataclass(frozen=True)
class CaseListEntry:
    """One case: a scan, the paths of its masks, and its other columns."""

    id: str
    #: The line in the case list, or `None` if the scan was discovered in a directory.
    line_number: int | None
    #: The scan. For a lobe map without a scan, it is the map.
    image: Path | FileSubset
    #: False if `id` was generated.
    has_explicit_id: bool = True
    series: str | None = None
    window_hu: tuple[float, float] | None = None
    group: str = ""
    patient: str = ""
    fold: str = ""
    lungs: Path | None = None
    lobes: Path | None = None
    lesions: Path | None = None
    patterns: Path | None = None
    effusion: Path | None = None
    #: Whether the `lesions` or `patterns` cell is "none".
    is_lesion_free: bool = False
    #: Whether the `effusion` cell is "none".
    is_effusion_free: bool = False
    #: Whether the lung mask includes tumour and nonaerated lung, which many contours exclude.
    has_complete_lungs: bool = False
    #: The name and text of every column except the paths, `id` and `series`.
    extra_columns: tuple[tuple[str, str], ...] = ()

    @property
    def has_scan(self) -> bool:
        """Whether `image` is a scan, and not a lobe map."""
        return self.image != self.lobes

    @property
    def has_reference(self) -> bool:
        """Whether the case has a mask, or is declared free of lesions or of effusion."""
        masks = (self.lungs, self.lobes, self.lesions, self.patterns, self.effusion)
        return any(masks) or self.is_lesion_free or self.is_effusion_free

    @property
    def patient_key(self) -> str:
        """A key that is equal for all cases of one patient."""
        return normalize_name(self.patient) or self.id

    @contextmanager
    def annotate_errors(self) -> Iterator[None]:
        """Prefix an `InputError` from the `with` block with the case's ID and line number."""
        try:
            yield
        except InputError as error:
            location = f" (line {self.line_number})" if self.line_number else ""
            raise InputError(f"Case {self.id}{location}: {error}", code=error.code) from None


def read_case_list(
    path: str | os.PathLike[str], *, allow_lobe_maps: bool = False
) -> list[CaseListEntry]:
    """Return the cases of a CSV file or workbook. Paths are relative to it, and are not opened.

    With `allow_lobe_maps`, the `lobes` column is required instead of `image`.
    """
    key_column = "lobes" if allow_lobe_maps else "image"
    rows = read_table(path, "case list", key_column, _KNOWN_COLUMNS)
    if allow_lobe_maps:
        for row in rows.values():
            row["image"] = row.get("image") or row["lobes"]
    base_directory = Path(path).absolute().parent
    cases = [
        _parse_case(row, f"case-{case_number:04}", line_number, base_directory)
        for case_number, (line_number, row) in enumerate(rows.items(), 1)
    ]
    if not cases:
        raise InputError(
            "The case list has a header but no cases. Add a row for each scan.",
            code="empty_case_list",
        )
    check_unique_values("case list", "id", [case.id for case in cases], code="duplicate_case_id")
    return cases


def _parse_case(
    row: TableRow, default_id: str, line_number: int, base_directory: Path
) -> CaseListEntry:
    if not row["image"]:
        raise InputError(
            f"Line {line_number} of the case list has no image. Enter a path, or remove the line.",
            code="missing_case_image",
        )

    def is_declared_absent(column: str) -> bool:
        return row.get(column, "").lower() == "none"

    paths = {
        column: base_directory / row[column].replace("\\", "/")
        for column in PATH_COLUMNS
        if row.get(column) and (column == "image" or not is_declared_absent(column))
    }
    return CaseListEntry(
        id=row.get("id") or default_id,
        line_number=line_number,
        image=paths["image"],
        has_explicit_id=bool(row.get("id")),
        series=_normalize_integer_cell(row.get("series", "")) or None,
        window_hu=_parse_window(row, line_number),
        group=row.get("group", ""),
        patient=row.get("patient", ""),
        fold=_normalize_integer_cell(row.get("fold", "")),
        lungs=paths.get("lungs"),
        lobes=paths.get("lobes"),
        lesions=paths.get("lesions"),
        patterns=paths.get("patterns"),
        effusion=paths.get("effusion"),
        is_lesion_free=is_declared_absent("lesions") or is_declared_absent("patterns"),
        is_effusion_free=is_declared_absent("effusion"),
        has_complete_lungs=row.get("lungs_complete", "").lower() in ("yes", "true", "1"),
        extra_columns=tuple(
            (column, cell)
            for column, cell in row.items()
            if column not in (*PATH_COLUMNS, "id", "series")
        ),
    )


def _parse_window(row: TableRow, line_number: int) -> tuple[float, float] | None:
    cells = [row.get(column, "") for column in WINDOW_COLUMNS]
    if not any(cells):
        return None
    black_hu, white_hu = map(parse_number, cells)
    if black_hu is None or white_hu is None:
        raise InputError(
            f"Line {line_number} of the case list needs a number in both window_low and "
            "window_high, or in neither.",
            code="incomplete_case_window",
        )
    return black_hu, white_hu


def _normalize_integer_cell(cell: str) -> str:
    """Return "1" for a cell such as "1.0", which a spreadsheet may write, and otherwise `cell`."""
    number = parse_number(cell)
    if number is not None and number.is_integer() and abs(number) < _MAX_INTEGER_CELL:
        return str(int(number))
    return cell
