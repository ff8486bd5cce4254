"""The measures of a cohort, with their titles and ranges.

They are derived from the numeric columns of `cases.csv`, so a new column needs no entry here.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from pneumetry.imaging.structures import LESIONS
from pneumetry.io.csv_writer import CellValue
from pneumetry.reporting.formatting import AERATION_LABELS, PRIMARY_MEASUREMENTS
from pneumetry.stats.inference import UNBOUNDED_RANGE, ValueRange

INVOLVEMENT_MEASURE_KEYS = (
    "lesion_percent",
    *(f"{pattern.name}_percent" for pattern in LESIONS.structures),
    "lobar_score",
)
PHYSIOLOGY_MEASURE_KEYS = ("volume_ml", "mean_hu", "gas_ml", "tissue_g")
#: The measures that are plotted, and that are still tested if there are many groups.
PRIMARY_MEASURE_KEYS = ("lesion_percent", *PHYSIOLOGY_MEASURE_KEYS)
#: The measures that tables list first, and that the page does not collapse.
LEADING_MEASURE_KEYS = (*INVOLVEMENT_MEASURE_KEYS, *PHYSIOLOGY_MEASURE_KEYS)
#: The values of `CohortMeasure.table_name`.
SUMMARY_TABLE_NAMES = ("involvement", "physiology", "aeration", "gravity", "other")

#: Numeric columns that do not describe the patient, or are too detailed for a cohort.
_IGNORED_COLUMN_PATTERN = re.compile(
    r"twin_.*|lesion_percent_(low|high)|.*_(image_number|position_mm)|aeration_.*_ml"
    r"|aeration_(?!none).*_g|gravity_\d+_(?!mean_hu).*"
    r"|(left|right)_(?!((upper|middle|lower)_lobe_)?lesion_percent$).*"
)
_UNIT_BY_SUFFIX = {"percent": "%", "ml": "mL", "g": "g", "hu": "HU", "mm": "mm", "cmh2o": "cmH2O"}
_LUNG_TOTAL_SUFFIXES = ("ml", "g", "count")
#: Any other title is generated from the key.
_TITLE_BY_KEY = {
    **{key: f"{name} ({unit})" for key, (name, unit, _) in PRIMARY_MEASUREMENTS.items()},
    **{f"aeration_{name}_percent": f"{label} (%)" for name, label in AERATION_LABELS.items()},
    "mean_hu": "Mean density (HU)",
    "mean_hu_change": "Change in density (HU)",
    "aeration_none_g": "Non-aerated tissue (g)",
    "air_ml": "Pleural air (mL)",
}
#: A measure's range is that of its key, or else of its unit, or else non-negative.
_RANGE_BY_KEY: dict[str, ValueRange] = {
    "lobar_score": (0, 25),
    "excess_tissue_g": UNBOUNDED_RANGE,
    "mean_hu_change": UNBOUNDED_RANGE,
}
_RANGE_BY_UNIT: dict[str, ValueRange] = {"%": (0, 100), "HU": (-1024, 3071)}
_NONNEGATIVE_RANGE = (0, math.inf)


@dataclass(frozen=True)
class CohortMeasure:
    """One numeric property of a scan."""

    #: Its column in `cases.csv`.
    key: str
    title: str
    decimal_count: int
    value_range: ValueRange
    #: Whether it is a sum over the lungs, which a partial scan underestimates.
    is_lung_total: bool

    @property
    def table_name(self) -> str:
        """The table that summarizes it."""
        if self.key in INVOLVEMENT_MEASURE_KEYS:
            return "involvement"
        if self.key in PHYSIOLOGY_MEASURE_KEYS:
            return "physiology"
        if re.fullmatch(r"aeration_.*_percent", self.key):
            return "aeration"
        return "gravity" if self.key.startswith("gravity_") else "other"


@cache
def get_cohort_measure(key: str) -> CohortMeasure:
    """Return the measure of the column `key`, whose last word determines the unit."""
    stem, _, suffix = key.rpartition("_")
    unit = _UNIT_BY_SUFFIX.get(suffix, "")
    name = (stem if unit else key).replace("_", " ").capitalize()
    name = re.sub(" lesion$", " involvement", name)
    name = re.sub(r"Gravity (\d+) mean", r"Band \1", name)
    return CohortMeasure(
        key=key,
        title=_TITLE_BY_KEY.get(key, f"{name} ({unit})" if unit else name),
        decimal_count=1 if unit in ("%", "") else 0,
        value_range=_RANGE_BY_KEY.get(key) or _RANGE_BY_UNIT.get(unit, _NONNEGATIVE_RANGE),
        is_lung_total=suffix in _LUNG_TOTAL_SUFFIXES,
    )


@cache
def _is_measure_key(key: str) -> bool:
    return not _IGNORED_COLUMN_PATTERN.fullmatch(key)


def extract_measure_values(
    cells: dict[str, CellValue], *, has_whole_lungs: bool
) -> dict[str, float]:
    """Return the measures among a result's `cells`. Lung totals require `has_whole_lungs`."""
    return {
        key: float(cell)
        for key, cell in cells.items()
        if _is_measure_key(key) and isinstance(cell, int | float) and not isinstance(cell, bool)
        if has_whole_lungs or not get_cohort_measure(key).is_lung_total
    }


def get_ordered_measures(keys: Iterable[str]) -> list[CohortMeasure]:
    """Return the measure of each distinct key, with those of `LEADING_MEASURE_KEYS` first."""
    distinct_keys = dict.fromkeys(keys)
    leading_keys = [key for key in LEADING_MEASURE_KEYS if key in distinct_keys]
    other_keys = [key for key in distinct_keys if key not in LEADING_MEASURE_KEYS]
    return [get_cohort_measure(key) for key in leading_keys + other_keys]
