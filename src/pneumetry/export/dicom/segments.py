"""The segments of an export, with their DICOM codes and a description of how each was produced."""

import highdicom as hd
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from pneumetry.imaging.layers import get_layer_kinds
from pneumetry.imaging.structures import DicomConcept, LayerKind, Structure, get_dicom_category
from pneumetry.results.record import LayerProvenance
from pneumetry.results.result_data import ResultData
from pneumetry.version import __version__

LUNG_CODE = Code("39607008", "SCT", "Lung")
_PLEURAL_CAVITY_CODE = Code("91381003", "SCT", "Pleural cavity")


def to_dicom_code(concept: DicomConcept) -> Code:
    """Convert `concept` to pydicom's type."""
    return Code(concept.value, concept.scheme, concept.meaning)


def get_finding_site(kind: LayerKind) -> Code:
    """Return the pleural cavity for a layer outside the lungs, and otherwise the lung."""
    return _PLEURAL_CAVITY_CODE if kind.disjoint_layer else LUNG_CODE


def list_segments(result: ResultData) -> list[tuple[LayerKind, Structure]]:
    """Return every structure of `result` with its layer, in order of segment number."""
    return [
        (kind, structure)
        for kind in get_layer_kinds(result.volumes)
        for structure in kind.structures
    ]


def build_segment_description(
    segment_number: int, kind: LayerKind, structure: Structure, provenance: LayerProvenance
) -> hd.seg.SegmentDescription:
    """Return the item of the SegmentSequence for `structure`, whose layer has `provenance`."""
    family, text = _describe_algorithm(provenance)
    if provenance.kind == "model":
        algorithm_type = "AUTOMATIC"
    else:
        algorithm_type = "SEMIAUTOMATIC" if family else "MANUAL"
    algorithm = None
    if family:
        name = " ".join(["pneumetry", *(step.name for step in provenance.steps)])
        version = provenance.release or __version__
        algorithm = hd.AlgorithmIdentificationSequence(name, family, version)
    description = hd.seg.SegmentDescription(
        segment_number=segment_number,
        segment_label=structure.title,
        segmented_property_category=to_dicom_code(get_dicom_category(kind)),
        segmented_property_type=to_dicom_code(structure.dicom_concept),
        algorithm_type=algorithm_type,
        algorithm_identification=algorithm,
        tracking_uid=hd.UID(),
        tracking_id=structure.title,
        anatomic_regions=[get_finding_site(kind)],
        display_color=hd.color.CIELabColor.from_string(structure.color),
    )
    if provenance.kind == "corrected":
        text += "; corrected by a person"
    description.SegmentDescription = text
    return description


def _describe_algorithm(provenance: LayerProvenance) -> tuple[Code | None, str]:
    """Return the family of the algorithm that produced a layer, if any did, and a description."""
    first_step = provenance.steps[0]
    is_thresholded = first_step.pattern_split == "density"
    pattern_note = "; patterns by an HU threshold" if is_thresholded else ""
    if first_step.name == "given":
        is_refined = len(provenance.steps) > 1
        text = "Given as a mask, and refined" if is_refined else "Given as a mask"
        if is_thresholded:
            return codes.DCM.HistogramAnalysis, text + pattern_note
        return (codes.DCM.MorphologicalOperations if is_refined else None), text
    if first_step.models:
        return codes.DCM.ArtificialIntelligence, "Automatic, by a neural network" + pattern_note
    if is_thresholded:
        return codes.DCM.HistogramAnalysis, "Thresholded by HU"
    return codes.DCM.MorphologicalOperations, "Automatic, by rule"
