"""Segmentations with named or coded segments, and the matching of segments to structures."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from pneumetry.errors import InputError, NoSegmentsError
from pneumetry.imaging.grid import Grid, compute_bounding_box
from pneumetry.imaging.morphology import find_nearest_codes
from pneumetry.imaging.structures import (
    LAYER_KINDS,
    LESIONS,
    LUNGS,
    SIDE_CODES,
    LayerKind,
    Structure,
)
from pneumetry.io.volumes.reader import LoadedVolume

#: Words that do not distinguish one structure from another.
_STOP_WORDS = {"of", "the", "lung", "pulmonary", "lobe", "opacity", "opacities", "mask", "segment"}
_SIDE_ABBREVIATIONS = {"l": "left", "lt": "left", "r": "right", "rt": "right"}
#: The names of a segment that is a whole layer. For any other layer, it is the layer's name.
_WHOLE_LAYER_PATTERNS = {
    LUNGS.name: r"\W*(both |whole |total )?lungs?\W*\d*",
    LESIONS.name: r".*(lesion|infection|opacit|pneumonia|infiltrat|covid).*",
}
#: The largest uint8. Larger labels are clipped to it when a file is read, so it is ambiguous.
_MAX_CODE = 255


@dataclass(frozen=True)
class NamedSegment:
    """One segment of a Slicer or DICOM segmentation."""

    name: str
    #: The coding scheme and code value of its concept.
    concept_code: tuple[str, str]
    #: The meaning of its concept, followed by that of any modifier.
    concept_meaning: str
    #: Its voxel value in a Slicer file, or `None` in a DICOM SEG.
    label_value: int | None
    #: Returns its Boolean mask, in the axis order of the file's grid.
    load_mask: Callable[[], np.ndarray]


@dataclass(frozen=True)
class NamedSegmentation:
    """The segments of one file, which may overlap, and their grid."""

    grid: Grid
    segments: list[NamedSegment]


@dataclass(frozen=True)
class MergedSegments:
    """Segments merged into one mask, in the axis order of their grid."""

    codes: np.ndarray
    #: Whether `codes` are the requested codes, and not the file's labels.
    has_recognized_segments: bool
    #: The number of nonempty segments that match no structure.
    unknown_segment_count: int = 0


#: A segment, and the structure that it matches.
_IdentifiedSegment = tuple[NamedSegment, Structure]


def parse_slicer_segmentation(volume: LoadedVolume) -> NamedSegmentation:
    """Return the segments of a 3D Slicer `.seg.nrrd` file."""
    fields = volume.segment_fields
    layers = volume.array.reshape(*volume.array.shape[:3], -1)
    indices = sorted({int(re.findall(r"\d+", key)[0]) for key in fields})
    segments = [_parse_slicer_segment(fields, index, layers) for index in indices]
    return NamedSegmentation(Grid(layers.shape[:3], volume.affine), segments)


def _parse_slicer_segment(fields: dict[str, str], index: int, layers: np.ndarray) -> NamedSegment:
    layer_count = layers.shape[3]
    # Before Slicer 4.11, each segment had a separate layer.
    layer = fields.get(f"Segment{index}_Layer", str(index if layer_count > 1 else 0))
    label = fields.get(f"Segment{index}_LabelValue", "1")
    if not (layer.isdecimal() and int(layer) < layer_count and label.isdecimal()):
        raise InputError(
            f"Segment {index} refers to a layer or label that the file lacks. Save it again.",
            code="invalid_segment_reference",
        )
    if not 0 < int(label) < _MAX_CODE:
        raise InputError(
            f"Segment {index} has the label {int(label)}, and labels must be from 1 to "
            f"{_MAX_CODE - 1}. Save only the required segments.",
            code="segment_label_out_of_range",
        )
    concept_code, concept_meaning = _parse_terminology(fields.get(f"Segment{index}_Tags", ""))
    return NamedSegment(
        name=fields.get(f"Segment{index}_Name", ""),
        concept_code=concept_code,
        concept_meaning=concept_meaning,
        label_value=int(label),
        load_mask=partial(np.equal, layers[..., int(layer)], int(label)),
    )


def _parse_terminology(tags: str) -> tuple[tuple[str, str], str]:
    """Return the `concept_code` and `concept_meaning` in a Slicer segment's `tags`.

    The entry is "context~category~type~modifier~...", and each concept is "scheme^value^meaning".
    """
    entry_match = re.search(r"TerminologyEntry:([^|]*)", tags)
    type_and_modifier = entry_match[1].split("~")[2:4] if entry_match else []
    concepts = [text.split("^") for text in type_and_modifier if text.count("^") == 2]
    scheme, value, _ = concepts[0] if concepts else ("", "", "")
    return (scheme, value), " ".join(meaning for _, _, meaning in concepts)


def identify_structure(segment: NamedSegment) -> Structure | None:
    """Match `segment` by its concept's code, or else by the words of that meaning or its name."""
    declared = [(kind, structure) for kind in LAYER_KINDS.values() for structure in kind.structures]
    for _, structure in declared:
        if segment.concept_code == (structure.dicom_concept.scheme, structure.dicom_concept.value):
            return structure
    for words in map(_extract_keywords, (segment.concept_meaning, segment.name)):
        for kind, structure in declared:
            # A finding is the same structure on either side.
            keywords = words - set(SIDE_CODES) if kind.is_finding else words
            if keywords in _iter_structure_keywords(structure):
                return structure
    return None


def _extract_keywords(text: str) -> frozenset[str]:
    """Return the lower-case words of `text`, splitting camel case and removing stop words."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    return frozenset(_SIDE_ABBREVIATIONS.get(word, word) for word in words) - _STOP_WORDS


def _iter_structure_keywords(structure: Structure) -> Iterator[frozenset[str]]:
    """Yield each set of keywords that denotes `structure`, including acronyms such as "LUL"."""
    for text in (structure.name, structure.title, structure.dicom_concept.meaning):
        yield _extract_keywords(text)
        if len(words := text.lower().split()) == 3:
            yield frozenset({"".join(word[0] for word in words)})


def _is_whole_layer(segment: NamedSegment, kind: LayerKind) -> bool:
    pattern = _WHOLE_LAYER_PATTERNS.get(kind.name, kind.name)
    return any(
        re.fullmatch(pattern, text.lower()) for text in (segment.concept_meaning, segment.name)
    )


def merge_segments(
    segmentation: NamedSegmentation,
    kind: LayerKind | None,
    requested_codes: Mapping[Structure, int],
) -> MergedSegments:
    """Merge the segments that match a key of `requested_codes` into one mask with those codes.

    If none matches, segments that are named as the whole of `kind` are merged. A file in which
    nothing is recognized is read as a plain mask, with the file's labels.

    Raises:
        NoSegmentsError: The file has recognized segments, but none that is requested.
        InputError: `kind` has several structures, and the segments cannot be assigned to them.
    """
    identified: list[_IdentifiedSegment] = []
    unidentified: list[NamedSegment] = []
    for segment in segmentation.segments:
        if structure := identify_structure(segment):
            identified.append((segment, structure))
        else:
            unidentified.append(segment)
    whole_layers = [segment for segment in unidentified if kind and _is_whole_layer(segment, kind)]
    codes = np.zeros(segmentation.grid.shape, np.uint8, order="F")

    # The lungs can also be composed of their lobes.
    if any(
        structure in requested_codes or (kind is LUNGS and structure.parent in requested_codes)
        for _, structure in identified
    ):
        for segment, structure in identified:
            if structure in requested_codes:
                np.putmask(codes, segment.load_mask(), requested_codes[structure])
        if kind is not None:
            _add_enclosed_segments(codes, kind, identified, segmentation.grid)
        if codes.any() or not whole_layers:
            unknown_count = sum(bool(segment.load_mask().any()) for segment in unidentified)
            return MergedSegments(
                codes, has_recognized_segments=True, unknown_segment_count=unknown_count
            )

    if not whole_layers and (identified or any(map(_is_any_whole_layer, unidentified))):
        titles = ", ".join(structure.title.lower() for structure in requested_codes)
        raise NoSegmentsError(f"None of its segments is one of these, by code or name: {titles}.")
    segments = whole_layers or unidentified
    labels = [segment.label_value for segment in segments]
    has_distinct_labels = None not in labels and len(set(labels)) == len(labels)
    if not has_distinct_labels or (whole_layers and kind is not LUNGS):
        if kind and kind not in (LUNGS, LESIONS) and len(segments) > 1:
            titles = ", ".join(structure.title for structure in requested_codes)
            raise InputError(
                f"Its {len(segments)} segments cannot be identified. Name them: {titles}.",
                code="ambiguous_segments",
            )
        # Lung segments keep distinct labels, so that each can be assigned a side by its position.
        numbers = range(1, len(segments) + 1)
        labels = [min(number, _MAX_CODE) if kind is LUNGS else 1 for number in numbers]
    for segment, label in zip(segments, labels, strict=True):
        np.putmask(codes, segment.load_mask(), label or 0)
    return MergedSegments(codes, has_recognized_segments=False)


def _is_any_whole_layer(segment: NamedSegment) -> bool:
    return any(_is_whole_layer(segment, kind) for kind in LAYER_KINDS.values())


def _add_enclosed_segments(
    codes: np.ndarray, kind: LayerKind, identified: list[_IdentifiedSegment], grid: Grid
) -> None:
    """Add to `codes`, in place, the segments of the layers that `kind` encloses.

    A file whose segments cannot overlap has lesions, for example, subtracted from the lungs. The
    first segment that overlaps `codes` shows that this is not such a file, and ends the search.
    """
    enclosed_structures = {
        structure
        for inner_kind in LAYER_KINDS.values()
        if inner_kind.enclosing_layer is kind
        for structure in inner_kind.structures
    }
    enclosed = [pair for pair in identified if pair[1] in enclosed_structures]
    original_mask = codes > 0
    # A structure with a parent has a known code. The others then take the nearest code.
    for segment, structure in sorted(enclosed, key=lambda pair: pair[1].parent is None):
        mask = segment.load_mask()
        if (mask & original_mask).any():
            return
        if structure.parent:
            np.putmask(codes, mask, structure.parent.code)
            continue
        mask = mask & (codes == 0)
        if mask.any():
            box = compute_bounding_box(mask | (codes > 0))
            codes[box][mask[box]] = find_nearest_codes(codes[box], mask[box], grid.spacing_mm)
