"""A result as table rows: one for a study's `cases.csv`, and those of `slices.csv`."""

from pneumetry.io.csv_writer import CellValue
from pneumetry.measure.regions import (
    SIDE_INDEX_RANGES,
    RegionMetrics,
    SliceMeasurements,
    StructureVolumes,
)
from pneumetry.results.record import Record

Row = dict[str, CellValue]
#: The columns of an ensemble's range. A corrected result has no values for them.
LESION_RANGE_COLUMNS = ("lesion_percent_low", "lesion_percent_high")
_SIDE_PREFIXES = {"both": "", "left": "left_", "right": "right_"}
_FOCUS_FIELDS = ("volume_ml", "long_axis_mm", "lobe", "pattern", "image_number", "position_mm")
_BAND_FIELDS = ("gas_ml", "tissue_g", "superimposed_pressure_cmh2o")
_TWIN_FIELDS = ("mean_hu", "gas_ml", "tissue_g")


def flatten_record(record: Record) -> Row:
    """Return `record` as one row. Columns of one lung begin with "left_" or "right_"."""
    row = _flatten_overview(record)
    for side, prefix in _SIDE_PREFIXES.items():
        row |= {prefix + column: cell for column, cell in _flatten_side(record, side).items()}
    for name, lobe in (record.lobes or {}).items():
        row |= {f"{name}_lobe_{field_name}": value for field_name, value in vars(lobe).items()}
        row[f"{name}_lobe_score"] = (record.severity.lobe_scores or {}).get(name)
    row |= _flatten_findings(record)
    if record.twin:
        for field_name in _TWIN_FIELDS:
            row[f"twin_{field_name}"] = getattr(record.twin.measurements.both, field_name)
    return row


def build_slice_rows(slices: list[SliceMeasurements]) -> list[Row]:
    """Return a row for both lungs and for each lung of every slice, in order of slice index."""
    return [
        {
            "slice": measurements.index,
            "image_number": measurements.image_number,
            "position_mm": measurements.position_mm,
            "side": side,
            **_flatten_region_metrics(getattr(measurements, side)),
            **_flatten_structure_volumes(measurements.structures, side),
        }
        for measurements in sorted(slices, key=lambda measurements: measurements.index)
        for side in SIDE_INDEX_RANGES
    ]


def _flatten_overview(record: Record) -> Row:
    """Return the leading columns: the involvement, the grades and the method."""
    row: Row = {
        "lesion_percent": record.measurements.both.lesion_percent,
        "extent": record.severity.extent,
        "pattern": record.severity.pattern,
        "lobar_score": record.severity.lobar_score,
        "warnings": " ".join(warning.code for warning in record.warnings),
        "whole_lungs": record.scan.whole_lungs,
        "position": record.scan.position,
        "method": record.method.name,
        "edited": record.edited,
    }
    if record.lesion_percent_range:
        row.update(zip(LESION_RANGE_COLUMNS, record.lesion_percent_range, strict=True))
    if record.twin:
        row["excess_tissue_g"] = record.twin.excess_tissue_g["both"]
        row["mean_hu_change"] = record.twin.mean_hu_change["both"]
    return row


def _flatten_side(record: Record, side: str) -> Row:
    region = getattr(record.measurements, side)
    row = _flatten_region_metrics(region)
    for zone, percent in region.zone_lesion_percent.items():
        row[f"{zone}_zone_lesion_percent"] = percent
    return row | _flatten_structure_volumes(record.structures, side)


def _flatten_region_metrics(metrics: RegionMetrics) -> Row:
    row: Row = {
        field_name: value
        for field_name, value in vars(metrics).items()
        if value is None or isinstance(value, float)
    }
    for name, compartment in metrics.aeration.items():
        row[f"aeration_{name}_ml"] = compartment.volume_ml
        row[f"aeration_{name}_g"] = compartment.mass_g
        row[f"aeration_{name}_percent"] = compartment.percent
    for band_number, mean_hu in enumerate(metrics.gravity_mean_hu, 1):
        row[f"gravity_{band_number}_mean_hu"] = mean_hu
    return row


def _flatten_structure_volumes(structures: dict[str, StructureVolumes], side: str) -> Row:
    return {
        column: volume_ml
        for volumes_by_side in structures.values()
        for column, volume_ml in volumes_by_side[side].items()
    }


def _flatten_findings(record: Record) -> Row:
    """Return the distribution, the foci, the gravity bands of both lungs, and the summary."""
    row: Row = dict(vars(record.distribution)) if record.distribution else {}
    if record.foci is not None:
        row["focus_count"] = len(record.foci)
        for field_name in _FOCUS_FIELDS:
            value = getattr(record.foci[0], field_name) if record.foci else None
            row[f"largest_focus_{field_name}"] = value
    for band_number, band in enumerate(record.measurements.both.bands or (), 1):
        for field_name in _BAND_FIELDS:
            row[f"gravity_{band_number}_{field_name}"] = getattr(band, field_name)
        for name, compartment in band.aeration.items():
            row[f"gravity_{band_number}_aeration_{name}_percent"] = compartment.percent
    row["summary"] = record.summary
    return row
