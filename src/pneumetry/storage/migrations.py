"""Converting format 1 of results, edits and studies to the current format, as they are read."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pneumetry.imaging.metadata import PatientMetadata
from pneumetry.io.csv_writer import strip_formula_escape
from pneumetry.io.tables import read_table
from pneumetry.measure.regions import compute_percent
from pneumetry.storage.case_registry import (
    IDENTIFIER_KEY_PATH,
    REGISTRY_PATH,
    CaseProvenance,
    CaseRegistry,
)
from pneumetry.storage.case_table import (
    CASE_TABLE_FILENAME,
    VISIT_COLUMNS,
    has_valid_review,
    merge_table_edits,
    read_case_table,
)

StoredJson = dict[str, Any]

#: A format 1 edit packs both layers into one label: the lung code plus this times the lesion code.
_V1_LESION_CODE_FACTOR = 4
_V1_OBSOLETE_STUDY_PATHS = ("private/ids.json", "private/columns.json", "private/finished")
_V1_MEASURED_COLUMN = re.compile(
    r"(left_|right_|twin_)?((volume|gas|lesion|ground.glass|consolidation)_(ml|percent)|tissue_g"
    r"|(lesion_|gravity_\d_)?mean_hu|aeration_\w+_(ml|g)|\w+_(zone|lobe)_lesion_percent)"
    r"|lesion_percent_(low|high)|extent|pattern|lobar_score|warnings|whole_lungs|position|method"
    r"|edited|excess_tissue_g|mean_hu_change"
)


def migrate_result(
    stored: StoredJson, read_unedited: Callable[[], StoredJson | None]
) -> StoredJson:
    """Return the content of a `result.json` in the current format.

    Format 1 has one method and one `edited` flag instead of each layer's provenance, which is
    inferred by comparison with the unedited result that `read_unedited` returns.
    """
    if stored["format_version"] != 1:
        return stored
    for measurements in (stored["measurements"], (stored["twin"] or {}).get("measurements", {})):
        for region in measurements.values():
            for compartment in region["aeration"].values():
                volume_ml = compartment["volume_ml"]
                compartment["percent"] = compute_percent(volume_ml, region["volume_ml"])
    return stored | {"origins": _infer_v1_provenance(stored, read_unedited())}


def _infer_v1_provenance(stored: StoredJson, unedited: StoredJson | None) -> StoredJson:
    origins = {}
    for name, steps in _infer_v1_steps(stored).items():
        if (filename := f"{name}.nii.gz") not in stored["files"]:
            continue
        is_unchanged = unedited and unedited["files"].get(filename) == stored["files"][filename]
        if stored["edited"] and name in ("lungs", "lesions") and not is_unchanged:
            kind = "corrected"
        else:
            kind = "given" if steps[0]["name"] == "given" else "model"
        origins[name] = {"kind": kind, "steps": steps, "release": stored["versions"]["pneumetry"]}
    # The default brush classified by density, and the only evidence of it is a larger lesion.
    is_only_erased = unedited and all(
        region[key] <= unedited["measurements"][side][key]
        for side, region in stored["measurements"].items()
        for key in ("lesion_ml", "consolidation_ml")
    )
    origins["lesions"]["painted_by_density"] = stored["edited"] and not is_only_erased
    return origins


def _infer_v1_steps(stored: StoredJson) -> dict[str, list[StoredJson]]:
    """Return the steps behind each volume that a format 1 result can have."""
    models = dict(stored["method"]["models"])
    mask_step = {"name": "given", "description": "A mask was given."}
    lung_steps: list[StoredJson] = [mask_step]
    if stored["lungs_source"] == "network":
        description, hashes = "A U-Net outlines the lungs.", {"lungs": models.pop("lungs")}
        lung_steps = [{"name": "lungs", "description": description, "models": hashes}]
    if radius_mm := stored["repair_radius_mm"]:
        description = f"They are repaired with a ball of {radius_mm:g} mm radius."
        settings = {"radius_mm": radius_mm}
        lung_steps.append({"name": "repair", "description": description, "settings": settings})
    lesion_steps = [stored["method"] | {"models": models}]
    lesion_outputs = dict.fromkeys(("lesions", "uncertainty", "difference"), lesion_steps)
    return {"lungs": lung_steps, "lobes": [mask_step], **lesion_outputs}


def migrate_edit(stored: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Return the arrays of a journal entry in the current format.

    Format 1 does not record the tool, so both layers count as edited, and any lesion as
    classified by density.
    """
    if stored["format_version"] != 1:
        return stored
    lesion_codes, lung_codes = np.divmod(stored["labels"], _V1_LESION_CODE_FACTOR)
    return {
        "voxels": stored["voxels"],
        "codes_lungs": lung_codes,
        "codes_lesions": lesion_codes,
        "drawn": np.array(["lungs", "lesions"]),
        "by_density": np.array(lesion_codes.any()),
    }


def migrate_study(directory: Path, index: StoredJson) -> CaseRegistry | None:
    """Return a registry for a format 1 study, or `None` if the study has a registry file.

    Format 1 has only the table and the key, which also lists the scans that have no row.
    """
    if index["format_version"] != 1 or os.path.exists(directory / REGISTRY_PATH):
        return None
    rows = read_case_table(directory) if (directory / CASE_TABLE_FILENAME).exists() else {}
    measured_columns = list(filter(_V1_MEASURED_COLUMN.fullmatch, next(iter(rows.values()), {})))
    # A user's column may have a name that the current format reserves.
    reserved_names = {*VISIT_COLUMNS, "revision"}
    if not all(map(has_valid_review, rows.values())):
        reserved_names.add("review")
    renamed_rows = {
        line: {f"listed_{name}" if name in reserved_names else name: row[name] for name in row}
        for line, row in rows.items()
    }
    registry = CaseRegistry(directory, measured_columns=measured_columns)
    merge_table_edits(registry, renamed_rows)
    if os.access(directory / IDENTIFIER_KEY_PATH, os.R_OK):
        _merge_v1_key(registry)
    return registry


def _merge_v1_key(registry: CaseRegistry) -> None:
    entries = {entry.id: entry for entry in registry.entries}
    key_rows = read_table(registry.directory / IDENTIFIER_KEY_PATH, "study's key", "id", ())
    for escaped_row in key_rows.values():
        row = {name: strip_formula_escape(cell) for name, cell in escaped_row.items()}
        if (entry := entries.get(row["id"])) is None:
            entry = registry.add_entry(row["id"])
            entry.status, entry.message = "passed_over", "It had no row in the table."
        identifiers = {name: row.get(name, "") for name in vars(PatientMetadata())}
        entry.subject = PatientMetadata(**identifiers)
        has_listed_id = not re.fullmatch(r"case-\d{4,}", entry.id)
        entry.provenance = CaseProvenance(
            source=row.get("source", ""),
            series=row.get("series", ""),
            is_listed=has_listed_id,
            has_listed_id=has_listed_id,
        )


def remove_obsolete_study_files(directory: Path) -> None:
    """Remove the private files of format 1, once the study has been saved with a registry."""
    for path in (directory / name for name in _V1_OBSOLETE_STUDY_PATHS):
        if path.is_dir():
            shutil.rmtree(path)
        elif path.exists():
            path.unlink()
