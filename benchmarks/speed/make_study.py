"""Extend a study of one case with random numbers and outcomes: make_study.py STUDY CASE_COUNT"""

import json
import os
import random
import sys
from pathlib import Path

from pneumetry.storage.studies import open_registry_transaction
from pneumetry.study.batch.registry_updates import refresh_entry_from_result


def write_random_case(template_directory, directory, index, rng):
    """Write a copy of a result whose measurements are scaled by random factors."""
    directory.mkdir()
    for mask_path in template_directory.glob("*.nii.gz"):
        os.link(mask_path, directory / mask_path.name)
    text = (template_directory / "result.json").read_text()
    scaled = json.loads(text, parse_float=lambda number: float(number) * rng.uniform(0.7, 1))
    stored = json.loads(text) | {"measurements": scaled["measurements"], "lobes": scaled["lobes"]}
    stored["scan"]["sha256"] = f"{index:064}"
    (directory / "result.json").write_text(json.dumps(stored, indent=1))


def main():
    directory, case_count, rng = Path(sys.argv[1]), int(sys.argv[2]), random.Random(0)
    with open_registry_transaction(directory) as registry:
        for index in range(case_count):
            entry = registry.add_entry(f"case-{index + 1:04}") if index else registry.entries[0]
            patient_index, visit_index = divmod(index, 2)
            entry.columns |= {
                "patient": f"p{patient_index}",
                "timepoint": f"day {7 * visit_index}",
                "group": "ward" if patient_index % 2 else "intensive care",
            }
            if index:
                write_random_case(directory / "case-0001", directory / entry.id, index, rng)
            refresh_entry_from_result(registry, entry)
    lines = (f"p{index},{rng.choice(['yes', 'no'])}\n" for index in range(case_count // 2))
    (directory / "clinical.csv").write_text("patient,died\n" + "".join(lines))


if __name__ == "__main__":
    main()
