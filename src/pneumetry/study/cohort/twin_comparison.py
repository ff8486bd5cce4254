"""Scans against their twins and against healthy scans, as in Table 2 of Connell et al. (2022)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pneumetry.errors import InputError
from pneumetry.study.cohort.groups import CohortGroup
from pneumetry.study.cohort.measures import CohortMeasure, get_cohort_measure
from pneumetry.study.cohort.tables import (
    CohortTable,
    add_holm_columns,
    iter_summary_rows,
    iter_test_rows,
)

_DEFAULT_HEALTHY_NAMES = ("healthy", "clear", "control", "controls", "normal")
#: Measures that both a scan and its twin have.
_ARM_MEASURE_KEYS = ("mean_hu", "gas_ml", "tissue_g")
#: Measures of a scan minus its twin.
_DIFFERENCE_MEASURE_KEYS = ("mean_hu_change", "excess_tissue_g")


@dataclass(frozen=True)
class ComparisonArm:
    """The scans of a group, or their twins."""

    group: CohortGroup
    is_twin: bool

    @property
    def kind(self) -> str:
        """Either "scan" or "twin"."""
        return "twin" if self.is_twin else "scan"

    @property
    def name(self) -> str:
        """Its label in tables and figures."""
        return f"{self.group.name}: {self.kind}"

    def get_values_by_patient(self, measure_key: str) -> dict[str, float]:
        """Return one value of a measure for each patient who has it."""
        return self.group.get_values_by_patient(measure_key, use_twin=self.is_twin)


def find_healthy_groups(groups: list[CohortGroup], requested_name: str | None) -> list[CohortGroup]:
    """Return the groups named `requested_name`, or by default those with a name such as "control".

    Raise `InputError` if no group has the requested name.
    """
    names = (requested_name.casefold(),) if requested_name else _DEFAULT_HEALTHY_NAMES
    healthy_groups = [group for group in groups if group.base_name.casefold() in names]
    if requested_name and not healthy_groups:
        choices = ", ".join(dict.fromkeys(group.base_name for group in groups))
        raise InputError(
            f"`healthy=` is {requested_name!r}, which is not a group. Choose from: {choices}.",
            code="unknown_healthy_group",
        )
    return healthy_groups


def build_comparison_arms(groups: list[CohortGroup]) -> list[ComparisonArm]:
    """Return the scan arm and then the twin arm of each group."""
    return [ComparisonArm(group, is_twin) for group in groups for is_twin in (False, True)]


def build_arm_summary_table(
    groups: list[CohortGroup], measures: Iterable[CohortMeasure]
) -> CohortTable:
    """Return a summary of each measure in each arm. The column `of` holds the arm's kind."""
    return [
        row
        for measure in measures
        for arm in build_comparison_arms(groups)
        for row in iter_summary_rows(arm.group, measure, use_twin=arm.is_twin, of=arm.kind)
    ]


def build_twin_summary_table(groups: list[CohortGroup]) -> CohortTable:
    """Return the density, gas and mass of each arm, and each group's difference from its twins."""
    rows = build_arm_summary_table(groups, map(get_cohort_measure, _ARM_MEASURE_KEYS))
    for measure in map(get_cohort_measure, _DIFFERENCE_MEASURE_KEYS):
        for group in groups:
            rows += iter_summary_rows(group, measure, of="scan less twin")
    return rows


def build_twin_test_table(
    groups: list[CohortGroup], healthy_groups: list[CohortGroup]
) -> CohortTable:
    """Return tests of each group's scans against its twins, and of both against healthy scans."""
    rows: CohortTable = []
    for measure in map(get_cohort_measure, _ARM_MEASURE_KEYS):
        for arm_a, arm_b in _iter_arm_pairs(groups, healthy_groups):
            rows += iter_test_rows(
                measure,
                (arm_a.name, arm_b.name),
                arm_a.get_values_by_patient(measure.key),
                arm_b.get_values_by_patient(measure.key),
            )
    return add_holm_columns(rows)


def _iter_arm_pairs(
    groups: list[CohortGroup], healthy_groups: list[CohortGroup]
) -> Iterator[tuple[ComparisonArm, ComparisonArm]]:
    for group in groups:
        scan_arm, twin_arm = build_comparison_arms([group])
        yield scan_arm, twin_arm
        if group not in healthy_groups:
            for healthy_group in healthy_groups:
                healthy_arm = ComparisonArm(healthy_group, is_twin=False)
                yield scan_arm, healthy_arm
                yield twin_arm, healthy_arm
