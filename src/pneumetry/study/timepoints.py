"""Chronological ordering of user-supplied timepoint labels, such as dates or "week 2"."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

from pneumetry.errors import InputError
from pneumetry.io.tables import DATE_ORDERS, normalize_name, parse_date_candidates, parse_number

_DAYS_BY_UNIT_PATTERN = {
    "h|hrs?|hours?": 1 / 24,
    "d|days?": 1,
    "w|wks?|weeks?": 7,
    "m|mos?|months?": 365.25 / 12,
    "y|yrs?|years?": 365.25,
}
_BASELINE_PATTERN = re.compile(r"base ?line|bl|admission|initial|index|first|before|pre(\W.*|op)?")
_FINAL_PATTERN = re.compile(r"follow\W?up|fu|discharge|final|last|after|post(\W.*|op)?")
#: Exactly one number, with the text before and after it.
_QUANTITY_PATTERN = re.compile(r"(\D*?)((?:(?<!\w)-)?\d+(?:[.,]\d+)?)(?:st|nd|rd|th)?(\D*)")
_DATE_WITHOUT_YEAR_PATTERN = re.compile(r"\d\d?(/\d\d?|\.\d\d?\.|\.0[1-9])")
_NEGATING_WORDS = {"before", "pre", "prior"}
_REMEDY = "Write dates as 2021-03-25, or give each timepoint as a number of days."


@dataclass(frozen=True)
class TimepointOrder:
    """The timepoints of one patient, in chronological order."""

    #: The days since the first timepoint, or `None` where that is unknown.
    days_by_label: dict[str, float | None]
    #: False if the labels do not determine their order, which is then the order of listing.
    is_order_known: bool = True


class _Quantity(NamedTuple):
    """The number in a label. `unit` is "days" for any duration, or else the label's words."""

    unit: str
    value: float


def order_timepoints(labels_by_patient: Mapping[str, Sequence[str]]) -> dict[str, TimepointOrder]:
    """Order the labels of each patient, or raise `InputError` if an order is ambiguous.

    The keys of `labels_by_patient` appear in error messages. Whether dates have the day or the
    month first is inferred from the dates of all patients.
    """
    all_labels = {label for labels in labels_by_patient.values() for label in labels}
    date_labels = set(filter(parse_date_candidates, all_labels))
    date_orders = _infer_date_orders(date_labels)
    timepoint_orders = {}
    for patient, labels in labels_by_patient.items():
        if len(labels) < 2:
            timepoint_orders[patient] = TimepointOrder(dict.fromkeys(labels))
        elif date_labels.issuperset(labels):
            timepoint_orders[patient] = _order_dates(patient, labels, date_orders)
        else:
            timepoint_orders[patient] = _order_text_labels(patient, labels)
    _check_listing_consistency(
        order for order in timepoint_orders.values() if not order.is_order_known
    )
    return timepoint_orders


def _infer_date_orders(date_labels: set[str]) -> list[str]:
    """Return those of `DATE_ORDERS` in which every label is a valid date."""
    candidates = [parse_date_candidates(label) for label in date_labels]
    date_orders = [order for order in DATE_ORDERS if all(order in dates for dates in candidates)]
    if len(date_orders) > 1 and any("." in label or "/" in label for label in date_labels):
        # With these separators, a two-digit year rarely comes first, as in 21/03/25 for 2021.
        return [order for order in date_orders if order != "ymd"]
    return date_orders


def _order_dates(patient: str, labels: Sequence[str], date_orders: list[str]) -> TimepointOrder:
    """Order dates. The days are known only if all of `date_orders` give the same ones."""
    if not date_orders:
        raise InputError(
            "Some timepoints have the day first and some the month, so their order is ambiguous. "
            f"{_REMEDY}",
            code="mixed_date_formats",
        )
    first, *alternatives = (_compute_days_by_label(labels, order) for order in date_orders)
    if any(list(alternative) != list(first) for alternative in alternatives):
        raise InputError(
            f"The timepoints of {patient} are ambiguous: their order depends on whether the day or "
            f"the month comes first, and no date in the study determines that. {_REMEDY}",
            code="ambiguous_date_format",
        )
    if any(alternative != first for alternative in alternatives):
        return TimepointOrder(dict.fromkeys(first))
    return TimepointOrder(first)


def _compute_days_by_label(labels: Sequence[str], date_order: str) -> dict[str, float | None]:
    timestamps = {label: parse_date_candidates(label)[date_order] for label in labels}
    first_date = min(timestamps.values()).date()
    return {
        label: (timestamps[label].date() - first_date).days
        for label in sorted(labels, key=timestamps.__getitem__)
    }


def _order_text_labels(patient: str, labels: Sequence[str]) -> TimepointOrder:
    """Order labels such as "baseline", "day 7", "T2" or "discharge"."""
    texts = {label: normalize_name(label).replace("_", " ") for label in labels}
    baseline_labels = [label for label in labels if _BASELINE_PATTERN.fullmatch(texts[label])]
    other_labels = [label for label in labels if label not in baseline_labels]
    quantities = {
        label: quantity for label in other_labels if (quantity := _parse_quantity(texts[label]))
    }
    units = {quantity.unit for quantity in quantities.values()}
    # The position of "discharge" or "follow-up" among several later timepoints is unknown.
    has_unpositioned_label = len(other_labels) > max(len(quantities), 1)

    if len(baseline_labels) > 1 or len(units) > 1 or has_unpositioned_label:
        if any(re.search(r"\d", text) for text in texts.values()):
            raise InputError(
                f"The timepoints of {patient} are ambiguous: they are neither all complete dates "
                f"nor all numbered in the same way. {_REMEDY}",
                code="mixed_timepoint_formats",
            )
        final_labels = [label for label in other_labels if _FINAL_PATTERN.fullmatch(texts[label])]
        middle_labels = [label for label in other_labels if label not in final_labels]
        ordered_labels = [*baseline_labels, *middle_labels, *final_labels]
        return TimepointOrder(dict.fromkeys(ordered_labels), is_order_known=False)

    positions = dict.fromkeys(baseline_labels, 0.0)
    positions |= {label: quantity.value for label, quantity in quantities.items()}
    ordered_labels = sorted(labels, key=lambda label: positions.get(label, math.inf))
    if units != {"days"}:
        return TimepointOrder(dict.fromkeys(ordered_labels))
    first_day = positions[ordered_labels[0]]
    return TimepointOrder(
        {label: round(positions[label] - first_day, 1) for label in ordered_labels}
    )


def _parse_quantity(text: str) -> _Quantity | None:
    """Parse a label such as "week 2" or "T1". Return `None` unless it has exactly one number."""
    match = _QUANTITY_PATTERN.fullmatch(text)
    if not match or _DATE_WITHOUT_YEAR_PATTERN.fullmatch(text):
        return None
    prefix, digits, suffix = match.groups()
    if (number := parse_number(digits)) is None:
        return None
    words = re.findall(r"[^\W\d]+", f"{prefix} {suffix}")
    sign = -1 if _NEGATING_WORDS.intersection(words) else 1
    for unit_pattern, days_per_unit in _DAYS_BY_UNIT_PATTERN.items():
        if any(re.fullmatch(unit_pattern, word) for word in words):
            return _Quantity("days", sign * number * days_per_unit)
    return _Quantity(" ".join(words), number)


def _check_listing_consistency(orders: Iterable[TimepointOrder]) -> None:
    """Raise `InputError` if different patients list the same labels in conflicting orders."""
    sorter: TopologicalSorter[str] = TopologicalSorter()
    for order in orders:
        for earlier_label, later_label in pairwise(order.days_by_label):
            sorter.add(normalize_name(later_label), normalize_name(earlier_label))
    try:
        sorter.prepare()
    except CycleError:
        raise InputError(
            "The timepoints are ambiguous: they are words, and patients have them listed in "
            f"different orders. {_REMEDY}",
            code="conflicting_timepoint_orders",
        ) from None
