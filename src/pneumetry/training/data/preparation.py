"""Splitting, validating and resampling the cases before training, and recording their use."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

from pneumetry.errors import InputError
from pneumetry.imaging.grid import Grid
from pneumetry.imaging.threads import map_in_threads
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.io.case_list import CaseListEntry
from pneumetry.io.reference_masks import read_reference_masks
from pneumetry.io.scans import read_scan
from pneumetry.measure.fingerprint import compute_lung_profile
from pneumetry.segmentation.lungs.segmenter import segment_lungs
from pneumetry.segmentation.model import Model, TrainingScanFingerprint
from pneumetry.segmentation.preprocessing import SliceNetworkSpec
from pneumetry.training.data.cache import CachedValue, DiskArrayCache
from pneumetry.training.data.examples import TrainingExample, build_training_example
from pneumetry.training.loop import TrainingProgressCallback

T = TypeVar("T")

#: In a case list without folds, one patient in this many is held out.
_HOLD_OUT_INTERVAL = 5
_CASES_PER_PROGRESS_LINE = 10


class EmptyLesionMasksError(InputError):
    """The training cases have lesion masks, but no mask contains a lesion."""

    code = "empty_lesion_masks"

    def __str__(self) -> str:
        return "Every lesion mask is empty, so there is nothing to train on. Check the masks."


@dataclass(frozen=True)
class PreparedCase:
    """A case that has been read and resampled for training."""

    case: CaseListEntry
    example: CachedValue[TrainingExample]
    sha256: str

    def compute_fingerprint(self, lung_model: Model) -> TrainingScanFingerprint:
        """Return the fingerprint, from the lungs that `lung_model` segments, as evaluation does."""
        example = self.example.load_value()
        grid = Grid.from_axial(example.hu.shape, example.spacing_mm)
        lungs = segment_lungs(Scan(grid.to_native_view(example.hu), grid.affine), lung_model)
        return build_scan_fingerprint(self.sha256, lungs)


def has_lung_mask(case: CaseListEntry) -> bool:
    """Return whether `case` lists a mask of its lungs or lobes."""
    return bool(case.lungs or case.lobes)


def has_lesion_mask(case: CaseListEntry) -> bool:
    """Return whether `case` lists a mask of its lesions, with or without patterns."""
    return bool(case.lesions or case.patterns)


def split_training_cases(
    cases: list[CaseListEntry], hold_out: str | None
) -> tuple[list[CaseListEntry], list[CaseListEntry]]:
    """Return the training cases and the held-out cases. No patient is in both.

    `hold_out` is a fold, or "none". By default it is the first fold or, in a list with fewer than
    two folds, every fifth patient.
    """
    folds = sorted({case.fold for case in cases} - {""})
    if hold_out == "none":
        held_out_patients = set()
    elif hold_out is not None and hold_out not in folds:
        raise InputError(
            f"`hold_out={hold_out!r}` is not a fold of the case list. "
            f"Choose from: {', '.join([*folds, 'none'])}.",
            code="unknown_fold",
        )
    elif hold_out is not None or len(folds) > 1:
        held_out_fold = hold_out or folds[0]
        held_out_patients = {case.patient_key for case in cases if case.fold == held_out_fold}
    else:
        patients = list(dict.fromkeys(case.patient_key for case in cases))
        held_out_patients = set(patients[_HOLD_OUT_INTERVAL - 1 :: _HOLD_OUT_INTERVAL])
    return (
        [case for case in cases if case.patient_key not in held_out_patients],
        [case for case in cases if case.patient_key in held_out_patients],
    )


def read_case_scan(case: CaseListEntry) -> Scan:
    """Read the scan of `case`, with its series and window."""
    return read_scan(case.image, series=case.series, window=case.window_hu)


def map_cases(
    cases: list[CaseListEntry],
    process_case: Callable[[CaseListEntry], T],
    on_progress: TrainingProgressCallback,
) -> list[T]:
    """Return `process_case(case)` for each case, in order, computed in threads.

    If any cases are refused, raise one `InputError` that lists them all.
    """
    counter = itertools.count(1)

    def try_process_case(case: CaseListEntry) -> T | InputError:
        try:
            with case.annotate_errors():
                return process_case(case)
        except InputError as error:
            return error.with_traceback(None)  # Its frames would keep the scan in memory.
        finally:
            checked_count = next(counter)
            if checked_count % _CASES_PER_PROGRESS_LINE == 0 or checked_count == len(cases):
                on_progress(f"Checked {checked_count} of {len(cases)} cases")

    outcomes = map_in_threads(try_process_case, cases)
    if messages := [str(outcome) for outcome in outcomes if isinstance(outcome, InputError)]:
        raise InputError(
            "\n  ".join(["Nothing was trained. Correct or remove these cases:", *messages]),
            code="invalid_training_cases",
        )
    return [outcome for outcome in outcomes if not isinstance(outcome, InputError)]


def prepare_training_cases(
    training_cases: list[CaseListEntry],
    held_out_cases: list[CaseListEntry],
    spec: SliceNetworkSpec,
    lung_model: Model | None,
    cache: DiskArrayCache,
    on_progress: TrainingProgressCallback,
) -> tuple[list[PreparedCase], list[PreparedCase]]:
    """Return the training set and the held-out set, on the grid of `spec` and stored in `cache`.

    The lungs of a case without a lung mask come from `lung_model`, or else from thresholding.
    """

    def prepare_case(case: CaseListEntry) -> PreparedCase:
        scan = read_case_scan(case)
        references = read_reference_masks(case, scan)
        fallback_lungs = segment_lungs(scan, lung_model).axial if lung_model else None
        example = build_training_example(scan, references, spec, fallback_lungs)
        return PreparedCase(case, cache.store_value(example), scan.sha256)

    prepared_cases = map_cases(training_cases + held_out_cases, prepare_case, on_progress)
    training_set = prepared_cases[: len(training_cases)]
    held_out_set = prepared_cases[len(training_cases) :]
    report_label_counts(
        count_label_kinds(training_set), count_label_kinds(held_out_set), on_progress
    )
    return training_set, held_out_set


def _count_lesion_label_kinds(prepared_cases: list[PreparedCase]) -> Counter[str]:
    return Counter(prepared.example.load_value().lesion_label_kind for prepared in prepared_cases)


def has_lesion_labels(prepared_cases: list[PreparedCase]) -> bool:
    """Return whether any case has a lesion mask that is not empty."""
    kind_counts = _count_lesion_label_kinds(prepared_cases)
    return bool(kind_counts["outlined"] or kind_counts["patterns"])


def count_label_kinds(prepared_cases: list[PreparedCase]) -> dict[str, int]:
    """Return the number of cases with each kind of label. The keys are stored in `model.json`."""
    kind_counts = _count_lesion_label_kinds(prepared_cases)
    lung_mask_count = sum(has_lung_mask(prepared.case) for prepared in prepared_cases)
    return {
        "lung masks given": lung_mask_count,
        "lung masks derived": len(prepared_cases) - lung_mask_count,
        "lesions outlined": kind_counts["outlined"] + kind_counts["patterns"],
        "of those, with patterns": kind_counts["patterns"],
        "lesion-free": kind_counts["none"],
        "lesions not labelled": kind_counts["unknown"],
    }


def report_label_counts(
    training_counts: dict[str, int],
    held_out_counts: dict[str, int],
    on_progress: TrainingProgressCallback,
) -> None:
    """Pass a table of both sets' counts to `on_progress`, line by line."""
    on_progress(f"{'':26}{'training':>9}{'held out':>10}")
    for name, count in training_counts.items():
        on_progress(f"{name:26}{count:9}{held_out_counts[name]:10}")


def choose_pattern_method(
    prepared_cases: list[PreparedCase], on_progress: TrainingProgressCallback
) -> Literal["network", "density"]:
    """Return "network" if any case has pattern labels, and otherwise "density"."""
    if _count_lesion_label_kinds(prepared_cases)["patterns"]:
        return "network"
    on_progress("No case has pattern labels, so lesions are split by density.")
    return "density"


def hash_prepared_cases(prepared_cases: list[PreparedCase]) -> str:
    """Return the SHA-256 of the scans and their labels, in order."""
    digest = hashlib.sha256()
    for prepared in prepared_cases:
        digest.update(prepared.sha256.encode() + prepared.example.load_value().labels.tobytes())
    return digest.hexdigest()


def build_scan_fingerprint(scan_sha256: str, lungs: LabelMap) -> TrainingScanFingerprint:
    """Return the record by which evaluation recognizes a training scan, or a copy of it."""
    lung_profile = compute_lung_profile(lungs.axial, lungs.grid.voxel_ml)
    return TrainingScanFingerprint(scan_sha256, lung_profile)


def merge_training_scans(
    source_models: Iterable[Model | None], new_scans: Iterable[TrainingScanFingerprint]
) -> list[TrainingScanFingerprint]:
    """Return the training scans of `source_models` and then `new_scans`, without duplicates."""
    inherited = (scan for model in source_models if model for scan in model.manifest.trained_on)
    return list({scan.sha256: scan for scan in (*inherited, *new_scans)}.values())


def collect_training_scans(
    prepared_cases: list[PreparedCase], lung_model: Model, source_models: Iterable[Model | None]
) -> list[TrainingScanFingerprint]:
    """Return the fingerprints of `prepared_cases`, merged with those of `source_models`.

    `source_models` are the models that were fine-tuned, distilled or copied.
    """
    new_scans = map_in_threads(lambda case: case.compute_fingerprint(lung_model), prepared_cases)
    return merge_training_scans(source_models, new_scans)
