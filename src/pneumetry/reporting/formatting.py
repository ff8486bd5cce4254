"""The labels and text formats that the terminal, the reports and the viewer share."""

import re
from collections.abc import Iterable

from pneumetry.imaging.metadata import PatientMetadata
from pneumetry.imaging.structures import (
    LAYER_KINDS,
    LESIONS,
    LOBES,
    PNEUMOTHORAX,
    ScalarMapKind,
    Structure,
)
from pneumetry.imaging.volumes import SliceLocation
from pneumetry.measure.regions import EMPHYSEMA_THRESHOLD_HU
from pneumetry.measure.voxel_statistics import GRAVITY_BAND_COUNT
from pneumetry.results.record import LayerProvenance, Record
from pneumetry.results.summary import describe_pleural_finding

REPORT_TITLE = "Pneumonia on chest CT"
AERATION_LABELS = {
    "hyperinflated": "Hyperinflated, < -900",
    "normal": "Normal, -900 to -500",
    "poor": "Poor, -500 to -100",
    "none": "None, -100 to 100",
    "above_100_hu": "Above 100 HU",
}
SHORT_DISCLAIMER = "Research software, not a medical device"
DISCLAIMER = (
    f"{SHORT_DISCLAIMER}. Any opacity (tumour, oedema, collapse, fibrosis) "
    "may be counted as lesion."
)
#: The patient's right precedes the left, as in the images.
SIDE_COLUMNS = ("both", "right", "left")
SIDE_TITLES = tuple(side.capitalize() for side in SIDE_COLUMNS)
#: The three right lobes, then the two left lobes.
LOBE_DISPLAY_ORDER = (*LOBES.structures[2:], *LOBES.structures[:2])
#: The label, unit and number of decimals of each main field of a `Region`.
PRIMARY_MEASUREMENTS = {
    "lesion_percent": ("Involvement", "%", 1),
    **{f"{pattern.name}_percent": (pattern.title, "%", 1) for pattern in LESIONS.structures},
    "volume_ml": ("Lung volume", "mL", 0),
    "lesion_ml": ("Lesion volume", "mL", 0),
    "gas_ml": ("Gas volume", "mL", 0),
    "tissue_g": ("Tissue mass", "g", 0),
    "mean_hu": ("Mean lung density", "HU", 0),
    "lesion_mean_hu": ("Mean lesion density", "HU", 0),
    "well_aerated_ml": ("Well-aerated lung", "mL", 0),
    "well_aerated_percent": ("Well-aerated lung", "%", 1),
    "emphysema_percent": (f"Emphysema, < {EMPHYSEMA_THRESHOLD_HU} HU", "%", 1),
    "percentile_15_hu": ("15th percentile", "HU", 0),
}
#: The number of hex digits that are printed of a SHA-256: in headings and for models, and for a
#: scan's voxels in the provenance.
SHORT_HASH_LENGTH, PIXEL_HASH_LENGTH = 12, 16


def format_number(value: float | None, digits: int = 0) -> str:
    """Return `value` with `digits` decimals, or "n/a" for `None`."""
    # Adding 0 turns -0.0 into 0.0.
    return "n/a" if value is None else f"{round(value, digits) + 0:.{digits}f}"


def format_signed_number(value: float | None, digits: int = 0) -> str:
    """Return `format_number(value, digits)`, with a plus sign if it rounds to more than 0."""
    text = format_number(value, digits)
    return f"+{text}" if value is not None and round(value, digits) > 0 else text


def format_slice_label(location: SliceLocation) -> str:
    """Return the image number (or else the index) and the position that identify a slice."""
    number = location.image_number
    name = f"Slice {location.index}" if number is None else f"Image {number}"
    return f"{name}, position {format_number(location.position_mm, 1)} mm"


def format_lobe_label(lobe: Structure) -> str:
    """Return the row label of `lobe`, such as "Right upper"."""
    return lobe.title.removesuffix(" lobe")


def format_band_labels(first_side: str = "ventral", last_side: str = "dorsal") -> list[str]:
    """Return the number of each gravity band, with its side for the first and the last."""
    inner_labels = map(str, range(2, GRAVITY_BAND_COUNT))
    return [f"1, {first_side}", *inner_labels, f"{GRAVITY_BAND_COUNT}, {last_side}"]


def format_coverage_suffix(record: Record) -> str:
    """Return the qualifier for a title if the lungs are truncated, or else an empty string."""
    return "" if record.scan.whole_lungs else " in the scanned part"


def format_grades(record: Record) -> dict[str, str]:
    """Return the extent, the pattern and any lobar score, by label."""
    severity = record.severity
    pattern = severity.pattern or "not graded"
    if record.method.pattern_split == "density" and severity.pattern not in (None, "none"):
        pattern += " (split by density)"
    grades = {"Extent": severity.extent or "not graded", "Pattern": pattern}
    if severity.lobar_score is not None:
        grades["Lobar score"] = f"{severity.lobar_score} of 25"
    return grades


def format_involvement(record: Record) -> dict[str, str]:
    """Return the involvement, an ensemble's range and a twin's excess tissue, by label."""
    percent = format_number(record.measurements.both.lesion_percent, 1)
    values = {f"Involvement{format_coverage_suffix(record)}": f"{percent}%"}
    if record.lesion_percent_range:
        low, high = (format_number(limit, 1) for limit in record.lesion_percent_range)
        values["Range of the networks"] = f"{low} to {high}%"
    if record.twin:
        values["Excess tissue"] = f"{format_number(record.twin.excess_tissue_g['both'])} g"
    return values


def format_warnings(record: Record) -> list[str]:
    """Return the messages to highlight: any pneumothorax, any correction, then the warnings."""
    messages = []
    if pneumothorax_message := describe_pleural_finding(record, PNEUMOTHORAX):
        messages.append(pneumothorax_message)
    if record.edited:
        messages.append("The masks were corrected by a reader, and the numbers follow them.")
    return messages + [warning.message for warning in record.warnings]


def format_grading_note(record: Record) -> str:
    """Return the thresholds by which `record` was graded, as a footnote."""
    severity = record.severity
    ct0_condition = f"under {severity.noise_floor_percent:g}%"
    if severity.sure_focus_ml:
        ct0_condition += f" with no focus of {severity.sure_focus_ml:g} mL"
    return (
        f"Percentages are of lung volume. CT0 is {ct0_condition}; "
        "CT1 is under 25%, CT2 under 50%, CT3 up to 75% and CT4 above. "
        f"Consolidation is significant from {severity.significant_consolidation_percent:g}% of "
        "the lesion volume."
    )


def format_scalar_map_caption(kind: ScalarMapKind) -> str:
    """Return the caption of a scalar map, with the limits of its colour scale if it has one."""
    if not kind.window:
        return kind.caption
    low, high = kind.window
    return f"{kind.caption}, {low} to {high} {kind.unit}"


def format_provenance(record: Record) -> list[tuple[str, str]]:
    """Return labelled lines on the origin of each layer, the scan, the models and the software."""
    scan = record.scan
    lines = [
        (name.capitalize(), _describe_layer_provenance(record.origins[name]))
        for name in LAYER_KINDS
        if name in record.origins
    ]
    shape = _format_dimensions(scan.shape)
    spacing = _format_dimensions(scan.spacing_mm)
    models = (
        f"{name} {sha256[:SHORT_HASH_LENGTH]}" for name, sha256 in record.method.models.items()
    )
    lines += [
        ("Scan", f"{scan.format}, {shape} voxels of {spacing} mm, {scan.hu} HU"),
        ("Series", scan.selection or ""),
        *(("Other series", description) for description in scan.other_series),
        ("Pixel hash", scan.sha256[:PIXEL_HASH_LENGTH]),
        ("Models", ", ".join(models)),
        ("Software", ", ".join(f"{name} {version}" for name, version in record.versions.items())),
    ]
    return [(label, text) for label, text in lines if text]


def _describe_layer_provenance(provenance: LayerProvenance) -> str:
    sentences = [step.description for step in provenance.steps]
    if provenance.kind == "corrected":
        sentences.append("A reader then corrected them.")
    return " ".join(sentences)


def _format_dimensions(sizes: Iterable[float]) -> str:
    return " \u00d7 ".join(f"{round(size, 2):g}" for size in sizes)


def format_patient_identity(patient: PatientMetadata) -> dict[str, str]:
    """Return the patient's name, ID and ISO study date, by label."""
    values = {
        "Patient": " ".join(patient.patient_name.replace("^", " ").split()),
        "ID": patient.patient_id,
        "Study date": re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", patient.study_date),
    }
    return {label: value or "not in the scan" for label, value in values.items()}
