"""The tables of a comparison's report."""

from pneumetry.followup.record import (
    CHANGE_MAP_KIND,
    FocusChange,
    LungChange,
    LungChangesBySide,
    Recruitment,
    RecruitmentMetrics,
    RegionChange,
)
from pneumetry.imaging.structures import CONSOLIDATION, GROUND_GLASS, PLEURA
from pneumetry.reporting.blocks import TableBlock
from pneumetry.reporting.formatting import (
    AERATION_LABELS,
    LOBE_DISPLAY_ORDER,
    SIDE_COLUMNS,
    SIDE_TITLES,
    format_band_labels,
    format_lobe_label,
    format_number,
    format_signed_number,
)

#: The label and the number of decimals of each field of `LungChange` in the table of totals.
_TOTAL_ROWS = {
    "before_lesion_percent": ("Involvement before (%)", 1),
    "after_lesion_percent": ("Involvement after (%)", 1),
    "lesion_percent_change": ("Involvement (points)", 1),
    "lesion_ml_change": ("Lesion volume (mL)", 0),
    "lesion_g_change": ("Lesion mass (g)", 0),
    "gas_ml_change": ("Gas (mL)", 0),
    "tissue_g_change": ("Tissue (g)", 0),
    "well_aerated_ml_change": ("Well-aerated lung (mL)", 0),
}
_CATEGORY_LABELS = {
    **{structure.name: structure.title for structure in CHANGE_MAP_KIND.structures},
    "consolidated": f"Became {CONSOLIDATION.title.lower()}",
    "faded": f"Became {GROUND_GLASS.title.lower()}",
}


def build_totals_table(changes: LungChangesBySide) -> TableBlock:
    """Tabulate the changes that require no registration, by side."""
    sides = _list_sides(changes)
    rows = []
    for field_name, (label, digits) in _TOTAL_ROWS.items():
        format_cell = format_signed_number if field_name.endswith("_change") else format_number
        rows.append([label, *(format_cell(getattr(side, field_name), digits) for side in sides)])
    if changes.both.pleura_change:
        for structure in PLEURA.structures:
            changes_ml = (side.pleura_change[f"{structure.name}_ml"] for side in sides)
            rows.append([f"{structure.title} (mL)", *map(format_signed_number, changes_ml)])
    return TableBlock(["", *SIDE_TITLES], rows)


def build_change_map_table(changes: LungChangesBySide) -> TableBlock:
    """Tabulate the volume by side, the mass and the percentage of each category of change."""
    rows = [
        [
            label,
            *(format_number(getattr(side, f"{category}_ml")) for side in _list_sides(changes)),
            format_number(getattr(changes.both, f"{category}_g")),
            format_number(getattr(changes.both, f"{category}_points"), 1),
        ]
        for category, label in _CATEGORY_LABELS.items()
    ]
    volume_titles = (f"{title} (mL)" for title in SIDE_TITLES)
    return TableBlock(["", *volume_titles, "Mass (g)", "Lung (%)"], rows)


def build_recruitment_table(recruitment: Recruitment) -> TableBlock:
    """Tabulate the recruitment of both lungs, each lung and each gravity band."""
    regions: dict[str, RecruitmentMetrics] = {
        "Both lungs": recruitment,
        "Right": recruitment.right,
        "Left": recruitment.left,
    }
    for label, band in zip(format_band_labels(), recruitment.bands, strict=True):
        regions[f"Band {label}"] = band
    rows = [
        [
            label,
            format_number(region.tissue_g),
            format_number(region.percent, 1),
            format_signed_number(region.gas_ml_change),
            format_signed_number(region.overinflated_ml_change),
        ]
        for label, region in regions.items()
    ]
    return TableBlock(["", "Recruited (g)", "Recruited (%)", "Gas (mL)", "Overinflated (mL)"], rows)


def build_lobe_table(lobes: dict[str, RegionChange]) -> TableBlock:
    """Tabulate the change of the lesions in each lobe."""
    rows = []
    for structure in LOBE_DISPLAY_ORDER:
        lobe = lobes[structure.name]
        rows.append(
            [
                format_lobe_label(structure),
                format_number(lobe.before_lesion_percent, 1),
                format_number(lobe.after_lesion_percent, 1),
                format_signed_number(lobe.lesion_g_change),
                format_number(lobe.new_ml),
                format_number(lobe.resolved_ml),
            ]
        )
    header = ["Lobe", "Before (%)", "After (%)", "Mass (g)", "New (mL)", "Resolved (mL)"]
    return TableBlock(header, rows)


def build_aeration_table(changes: LungChangesBySide) -> TableBlock:
    """Tabulate the change of each aeration compartment in percentage points, by side."""
    sides = _list_sides(changes)
    rows = [
        [label, *(format_signed_number(side.aeration_percent_change[name], 1) for side in sides)]
        for name, label in AERATION_LABELS.items()
    ]
    return TableBlock(["Points", *SIDE_TITLES], rows)


def build_focus_table(foci: list[FocusChange]) -> TableBlock:
    """Tabulate the location, volumes and course of `foci`."""
    rows = [
        [
            _format_focus_label(focus),
            format_number(focus.position_mm, 1),
            format_number(focus.before_ml, 1),
            format_number(focus.after_ml, 1),
            focus.course,
        ]
        for focus in foci
    ]
    return TableBlock(["Focus", "Position (mm)", "Before (mL)", "After (mL)", "Course"], rows)


def _format_focus_label(focus: FocusChange) -> str:
    number = focus.image_number
    slice_label = f"slice {focus.slice}" if number is None else f"image {number}"
    return f"{focus.place.capitalize()}, {slice_label}"


def _list_sides(changes: LungChangesBySide) -> list[LungChange]:
    return [getattr(changes, side) for side in SIDE_COLUMNS]
