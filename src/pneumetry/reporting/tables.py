"""The tables of a result's report."""

from pneumetry.imaging.structures import LAYER_KINDS, LESIONS
from pneumetry.measure.distribution import SUBPLEURAL_DEPTH_MM, LesionDistribution
from pneumetry.measure.regions import ZONE_NAMES, GravityBand, Lobe, Measurements, Region
from pneumetry.reporting.blocks import TableBlock
from pneumetry.reporting.formatting import (
    AERATION_LABELS,
    LOBE_DISPLAY_ORDER,
    PRIMARY_MEASUREMENTS,
    SIDE_COLUMNS,
    SIDE_TITLES,
    format_band_labels,
    format_lobe_label,
    format_number,
)
from pneumetry.results.record import Record

_DISTRIBUTION_LABELS = {
    "peripheral": f"Outer {SUBPLEURAL_DEPTH_MM} mm",
    "posterior": "Back half",
    "lower": "Lower half",
}


def build_measurement_table(record: Record) -> TableBlock:
    """Tabulate the primary measurements and the volumes of the other layers, by side."""
    regions = _list_side_regions(record.measurements)
    rows = []
    for field_name, (label, unit, digits) in PRIMARY_MEASUREMENTS.items():
        cells = (format_number(getattr(region, field_name), digits) for region in regions)
        rows.append([f"{label} ({unit})", *cells])
    for layer_name, volumes_by_side in record.structures.items():
        if layer_name not in LAYER_KINDS:
            continue
        for structure in LAYER_KINDS[layer_name].structures:
            volumes_ml = (volumes_by_side[side][f"{structure.name}_ml"] for side in SIDE_COLUMNS)
            rows.append([f"{structure.title} (mL)", *map(format_number, volumes_ml)])
    return TableBlock(["", *SIDE_TITLES], rows)


def build_lobe_table(lobes: dict[str, Lobe], scores: dict[str, int]) -> TableBlock:
    """Tabulate the volume, involvement, pattern volumes and score of each lobe."""
    rows = []
    for structure in LOBE_DISPLAY_ORDER:
        lobe = lobes[structure.name]
        pattern_volumes_ml = (getattr(lobe, f"{pattern.name}_ml") for pattern in LESIONS.structures)
        rows.append(
            [
                format_lobe_label(structure),
                format_number(lobe.volume_ml),
                format_number(lobe.lesion_percent, 1),
                *map(format_number, pattern_volumes_ml),
                format_number(scores.get(structure.name)),
            ]
        )
    pattern_titles = (f"{pattern.title} (mL)" for pattern in LESIONS.structures)
    return TableBlock(["Lobe", "mL", "Involved (%)", *pattern_titles, "Score"], rows)


def build_distribution_table(distribution: LesionDistribution) -> TableBlock:
    """Tabulate the share of the lesions, and of the lungs, that lies in each part of the lungs."""
    rows = [
        [
            label,
            format_number(getattr(distribution, f"{name}_percent")),
            format_number(getattr(distribution, f"lung_{name}_percent")),
        ]
        for name, label in _DISTRIBUTION_LABELS.items()
    ]
    return TableBlock(["Region", "% of lesion", "% of lung"], rows)


def build_zone_table(measurements: Measurements) -> TableBlock:
    """Tabulate the involvement of each craniocaudal third, by side."""
    regions = _list_side_regions(measurements)
    rows = [
        [
            f"{zone.capitalize()} third",
            *(format_number(region.zone_lesion_percent[zone], 1) for region in regions),
        ]
        for zone in reversed(ZONE_NAMES)
    ]
    return TableBlock(["Involvement (%)", *SIDE_TITLES], rows)


def build_aeration_table(measurements: Measurements) -> TableBlock:
    """Tabulate the volume and mass of each aeration compartment, and its percentage by side."""
    regions = _list_side_regions(measurements)
    rows = [
        [
            AERATION_LABELS[name],
            format_number(compartment.volume_ml),
            format_number(compartment.mass_g),
            *(format_number(region.aeration[name].percent, 1) for region in regions),
        ]
        for name, compartment in measurements.both.aeration.items()
    ]
    return TableBlock(["HU", "mL", "g", "%", "Right (%)", "Left (%)"], rows)


def build_band_table(bands: dict[str, GravityBand]) -> TableBlock:
    """Tabulate the density, gas, tissue and superimposed pressure of `bands`, by label."""
    rows = [
        [
            label,
            *map(format_number, (band.mean_hu, band.gas_ml, band.tissue_g)),
            format_number(band.superimposed_pressure_cmh2o, 1),
        ]
        for label, band in bands.items()
    ]
    return TableBlock(["Band", "HU", "Gas (mL)", "Tissue (g)", "Pressure (cmH2O)"], rows)


def build_band_aeration_table(bands: dict[str, GravityBand]) -> TableBlock:
    """Tabulate the percentage of each aeration compartment in `bands`, by label."""
    rows = [
        [label, *(format_number(compartment.percent) for compartment in band.aeration.values())]
        for label, band in bands.items()
    ]
    titles = (label.partition(",")[0] for label in AERATION_LABELS.values())
    return TableBlock(["Band", *titles], rows)


def build_twin_table(scan: Region, twin: Region) -> TableBlock:
    """Tabulate the gas, tissue and densities of the lungs in the scan and in its healthy twin."""
    value_pairs: dict[str, tuple[float | None, float | None]] = {
        "Gas volume (mL)": (scan.gas_ml, twin.gas_ml),
        "Tissue mass (g)": (scan.tissue_g, twin.tissue_g),
        "Mean density (HU)": (scan.mean_hu, twin.mean_hu),
    }
    for index, label in enumerate(format_band_labels()):
        band_pair = (scan.gravity_mean_hu[index], twin.gravity_mean_hu[index])
        value_pairs[f"Band {label} (HU)"] = band_pair
    rows = []
    for label, (scan_value, twin_value) in value_pairs.items():
        difference = None if scan_value is None or twin_value is None else scan_value - twin_value
        rows.append([label, *map(format_number, (scan_value, twin_value, difference))])
    return TableBlock(["", "Scan", "Twin", "Difference"], rows)


def _list_side_regions(measurements: Measurements) -> list[Region]:
    return [getattr(measurements, side) for side in SIDE_COLUMNS]
