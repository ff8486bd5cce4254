"""A result's numbers as a DICOM measurement report (TID 1500), marked as unverified."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import highdicom as hd
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from pneumetry.export.dicom.segments import (
    LUNG_CODE,
    get_finding_site,
    list_segments,
    to_dicom_code,
)
from pneumetry.export.dicom.source_datasets import make_series_arguments
from pneumetry.export.kinds import PRIVATE_CODING_SCHEME
from pneumetry.imaging.structures import LESIONS, LOBES, LUNGS, LayerKind
from pneumetry.measure.regions import GravityBand, RegionMetrics
from pneumetry.reporting import formatting
from pneumetry.results.result_data import ResultData
from pneumetry.version import __version__


class _Quantity(NamedTuple):
    """The coded name and unit of a measurement."""

    concept: Code
    unit: Code


def _define_private_quantity(code_value: str, meaning: str, unit: Code) -> _Quantity:
    return _Quantity(Code(code_value, PRIVATE_CODING_SCHEME, meaning), unit)


_ML = Code("ml", "UCUM", "milliliter")
_PERCENT = Code("%", "UCUM", "Percent")
_HU = Code("[hnsf'U]", "UCUM", "Hounsfield unit")
_GRAM = Code("g", "UCUM", "gram")
_MM = Code("mm", "UCUM", "millimeter")
_CMH2O = Code("cm[H2O]", "UCUM", "cm of water")
_NO_UNIT = Code("1", "UCUM", "no units")

_VOLUME = _Quantity(codes.SCT.Volume, _ML)
_MEAN_DENSITY = _Quantity(codes.DCM.MeanAttenuationCoefficient, _HU)
_INVOLVEMENT = _define_private_quantity("INVOLVEMENT", "Percent of lung involved", _PERCENT)
_LOBAR_SCORE = _define_private_quantity("SCORE", "Lobar score", _NO_UNIT)
#: The quantity of each field of a region, a lobe or a gravity band.
_LUNG_QUANTITIES = {
    "volume_ml": _VOLUME,
    "lesion_percent": _INVOLVEMENT,
    "lesion_ml": _define_private_quantity("LESION", "Lesion volume", _ML),
    "mean_hu": _MEAN_DENSITY,
    "gas_ml": _define_private_quantity("GAS", "Gas volume", _ML),
    "tissue_g": _Quantity(Code("118538004", "SCT", "Mass"), _GRAM),
    "well_aerated_ml": _define_private_quantity("WELL_AERATED", "Well-aerated lung volume", _ML),
    "well_aerated_percent": _define_private_quantity(
        "WELL_AERATED_PC", "Well-aerated lung", _PERCENT
    ),
    "emphysema_percent": _define_private_quantity("EMPHYSEMA", "Lung below -950 HU", _PERCENT),
    "percentile_15_hu": _define_private_quantity("PERC15", "15th percentile of lung density", _HU),
    "superimposed_pressure_cmh2o": _define_private_quantity(
        "PRESSURE", "Superimposed pressure", _CMH2O
    ),
}
_DISTRIBUTION_QUANTITIES = {
    "peripheral_percent": _define_private_quantity(
        "PERIPHERAL", "Lesion in the outer rind", _PERCENT
    ),
    "posterior_percent": _define_private_quantity("POSTERIOR", "Lesion in the back half", _PERCENT),
}
_FOCUS_QUANTITIES = {
    "volume_ml": _VOLUME,
    "long_axis_mm": _Quantity(codes.SCT.LongAxis, _MM),
    "mean_hu": _MEAN_DENSITY,
}
_CHEST_CT_PROCEDURE = Code("24627-2", "LN", "CT Chest")
_MAX_FOCUS_COUNT = 20


def build_measurement_report(
    result: ResultData, sources: list[Dataset], segmentation: hd.seg.Segmentation
) -> sr.Comprehensive3DSR:
    """Return a report with groups for both lungs, the foci, the gravity bands and each segment."""
    groups: list = [
        *_iter_finding_groups(result),
        *_iter_segment_groups(result, segmentation, sources[0].SeriesInstanceUID),
    ]
    device = sr.DeviceObserverIdentifyingAttributes(
        generate_uid(entropy_srcs=["pneumetry", __version__]), name=f"pneumetry {__version__}"
    )
    observer = sr.ObserverContext(codes.DCM.Device, device)
    content = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=observer), _CHEST_CT_PROCEDURE, groups
    )
    return sr.Comprehensive3DSR(
        evidence=[*sources, segmentation],
        content=content,
        is_complete=True,
        is_verified=False,
        **make_series_arguments("measurements"),
    )


def _iter_finding_groups(result: ResultData) -> Iterator[sr.MeasurementsAndQualitativeEvaluations]:
    """Yield the groups that reference no segment: both lungs, each focus and each gravity band."""
    both = result.measurements.both
    measurements = [
        *_build_measurements(both, _LUNG_QUANTITIES),
        *_build_measurements(result.distribution, _DISTRIBUTION_QUANTITIES),
        *_iter_aeration_measurements(both),
        *_build_score_measurements(result.severity.lobar_score),
    ]
    grades = (f"{label}: {value}." for label, value in formatting.format_grades(result).items())
    warnings = formatting.format_warnings(result)
    comments = [result.summary, formatting.DISCLAIMER, *warnings, " ".join(grades)]
    yield _build_group("Both lungs", measurements, comments=comments)

    codes_by_name = {
        structure.name: to_dicom_code(structure.dicom_concept)
        for _, structure in list_segments(result)
    }
    for number, focus in enumerate((result.foci or [])[:_MAX_FOCUS_COUNT], 1):
        yield _build_group(
            f"Focus {number}",
            _build_measurements(focus, _FOCUS_QUANTITIES),
            finding_type=codes_by_name[focus.pattern],
            finding_site=codes_by_name[focus.lobe or focus.side],
            comments=[formatting.format_slice_label(result.slices[focus.voxel[0]])],
        )
    for number, band in enumerate(both.bands or (), 1):
        measurements = _build_measurements(band, _LUNG_QUANTITIES)
        measurements += _iter_aeration_measurements(band)
        yield _build_group(f"Gravity band {number}", measurements)


def _build_group(
    tracking_id: str,
    measurements: list[sr.Measurement],
    *,
    finding_type: Code = LUNG_CODE,
    finding_site: Code = LUNG_CODE,
    comments: Iterable[str] = (),
) -> sr.MeasurementsAndQualitativeEvaluations:
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(hd.UID(), tracking_id),
        finding_type=finding_type,
        finding_sites=[sr.FindingSite(finding_site)],
        measurements=measurements,
    )
    for comment in comments:
        group[0].ContentSequence.append(sr.TextContentItem(codes.DCM.Comment, comment, "CONTAINS"))
    return group


def _iter_segment_groups(
    result: ResultData, segmentation: hd.seg.Segmentation, source_series_uid: str
) -> Iterator[sr.VolumetricROIMeasurementsAndQualitativeEvaluations]:
    for number, (kind, structure) in enumerate(list_segments(result), 1):
        description = segmentation.get_segment_description(number)
        yield sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
            sr.TrackingIdentifier(description.tracking_uid, description.tracking_id),
            referenced_segment=sr.ReferencedSegment(
                segmentation.SOPClassUID,
                segmentation.SOPInstanceUID,
                number,
                source_series=sr.SourceSeriesForSegmentation(source_series_uid),
            ),
            finding_type=to_dicom_code(structure.dicom_concept),
            finding_sites=[sr.FindingSite(get_finding_site(kind))],
            measurements=_build_structure_measurements(result, kind, structure.name),
        )


def _build_structure_measurements(
    result: ResultData, kind: LayerKind, name: str
) -> list[sr.Measurement]:
    """Return the measurements of the structure `name` of the layer `kind`."""
    if kind is LUNGS:
        return _build_measurements(getattr(result.measurements, name), _LUNG_QUANTITIES)
    if kind is LESIONS:
        quantities = {f"{name}_ml": _VOLUME, f"{name}_percent": _INVOLVEMENT}
        return _build_measurements(result.measurements.both, quantities)
    if kind is LOBES and result.lobes:
        measurements = _build_measurements(result.lobes[name], _LUNG_QUANTITIES)
        score = (result.severity.lobe_scores or {}).get(name)
        return measurements + _build_score_measurements(score)
    return _build_measurements(getattr(result, kind.name).both, {f"{name}_ml": _VOLUME})


def _build_measurements(source: object, quantities: dict[str, _Quantity]) -> list[sr.Measurement]:
    """Return a measurement for each key of `quantities` for which `source` has a value."""
    return [
        sr.Measurement(quantity.concept, round(value, 2), quantity.unit)
        for field_name, quantity in quantities.items()
        if (value := getattr(source, field_name, None)) is not None
    ]


def _build_score_measurements(score: int | None) -> list[sr.Measurement]:
    return [] if score is None else [sr.Measurement(_LOBAR_SCORE.concept, score, _LOBAR_SCORE.unit)]


def _iter_aeration_measurements(region: RegionMetrics | GravityBand) -> Iterator[sr.Measurement]:
    for number, (name, compartment) in enumerate(region.aeration.items(), 1):
        meaning = f"Aeration: {formatting.AERATION_LABELS[name]}"
        concept = Code(f"AERATION_{number}", PRIVATE_CODING_SCHEME, meaning)
        quantities = {"volume_ml": _Quantity(concept, _ML), "percent": _Quantity(concept, _PERCENT)}
        yield from _build_measurements(compartment, quantities)
