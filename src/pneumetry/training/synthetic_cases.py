"""`pneumetry synthesize`: training cases made by adding synthetic pneumonia to a healthy scan."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pneumetry.imaging.volumes import AIR_HU
from pneumetry.io.csv_writer import write_csv
from pneumetry.io.volumes.writer import write_nifti
from pneumetry.measure.severity import NOISE_FLOOR_PERCENT
from pneumetry.results.result_data import ResultData
from pneumetry.segmentation.lesions.postprocessing import resample_lesion_codes, resample_scalar_map
from pneumetry.segmentation.lesions.twin import compute_twin_lesion_map
from pneumetry.segmentation.model import Model
from pneumetry.segmentation.twin_generator import CoronalVolume, TwinGenerator
from pneumetry.storage.directories import DirectoryFormat
from pneumetry.synthesis.pneumonia import generate_random_lesions

SYNTHESIS_DIRECTORY = DirectoryFormat("synthesis", "synthesis.json", format_version=1)
#: The fraction of the lung that has lesions is log-uniform in this range.
_LESION_FRACTION_RANGE = (0.04, 0.45)
#: The patient key is this many hexadecimal digits of the source scan's hash.
_PATIENT_KEY_LENGTH = 12


def write_synthetic_cases(
    healthy_result: ResultData,
    model: Model,
    output_directory: Path,
    count: int,
    seed: int,
    on_progress: Callable[[str], None],
) -> None:
    """Write `count` diseased versions of a scan, with their masks and a case list.

    `healthy_result` is the scan's analysis by the twin `model`. An unguided generator is
    deterministic, so it yields one case whatever `count` is.
    """
    scan = healthy_result.image
    lung_mask = healthy_result.lungs.axial > 0
    generator = model.generator("sicken")
    coronal = generator.spec.build_coronal_volume(scan, healthy_result.lungs)
    existing_percent = healthy_result.measurements.both.lesion_percent or 0
    has_existing_lesions = existing_percent >= NOISE_FLOOR_PERCENT
    if has_existing_lesions:
        on_progress(
            f"The scan already has lesions in {existing_percent:.1f}% of the lungs. "
            "The masks include them."
        )
    if count > 1 and not generator.spec.guided:
        on_progress("This model generates only one diseased scan from each healthy scan.")
        count = 1

    def synthesize_case(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        change_hu, lesion_map = (
            volume.swapaxes(0, 1) for volume in _generate_disease(generator, coronal, rng)
        )
        hu = resample_scalar_map(change_hu, scan, coronal.box, np.int16)
        hu *= lung_mask
        hu += scan.axial
        lesions = resample_lesion_codes(lesion_map, np.zeros_like(lesion_map), scan, coronal.box)
        lesions = lesions * lung_mask
        if has_existing_lesions:
            lesions |= healthy_result.lesions.axial > 0
        return hu.clip(AIR_HU, None, out=hu), lesions

    def write_files(staging_directory: Path) -> dict[str, Any]:
        def write_volume(stem: str, axial: np.ndarray) -> str:
            filename = f"{stem}.nii.gz"
            write_nifti(staging_directory / filename, scan.grid.to_native_view(axial), scan)
            return filename

        lungs_filename = write_volume("lungs", healthy_result.lungs.axial)
        patient_key = scan.sha256[:_PATIENT_KEY_LENGTH]
        rows = []
        for case_number in range(1, count + 1):
            hu, lesions = synthesize_case(np.random.default_rng([seed, case_number]))
            stem = f"sick-{case_number:03}"
            lesion_percent = 100 * lesions.sum() / lung_mask.sum()
            on_progress(f"{stem}: lesions in {lesion_percent:.1f}% of the lungs")
            rows.append(
                {
                    "id": f"{patient_key}-{seed}-{case_number}",
                    "image": write_volume(stem, hu),
                    "lungs": lungs_filename,
                    "lesions": write_volume(f"{stem}_lesions", lesions),
                    "group": "synthetic",
                    "patient": patient_key,
                }
            )
        write_csv(staging_directory / "cases.csv", rows)
        return {"scan": scan.sha256, "seed": seed, "models": model.hashes}

    SYNTHESIS_DIRECTORY.write_directory(output_directory, write_files)


def _generate_disease(
    generator: TwinGenerator, coronal: CoronalVolume, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the change in HU, and a map that is positive in the lesions."""
    if not generator.spec.guided:
        change_hu, _ = generator.translate_volume(coronal)
        return change_hu, compute_twin_lesion_map("smoothed", coronal, change_hu, None)
    lesion_fraction = float(np.exp(rng.uniform(*np.log(_LESION_FRACTION_RANGE))))
    lesions = generate_random_lesions(coronal.lung, coronal.spacing_mm[2], lesion_fraction, rng)
    change_hu, _ = generator.translate_volume(coronal, lesions.compute_hu_increase(coronal.hu))
    return change_hu, lesions.region - 0.5
