"""`pneumetry train twin`: a twin model, from unlabelled diseased and healthy scans."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from pneumetry.errors import InputError
from pneumetry.io.case_list import CaseListEntry
from pneumetry.segmentation.lungs.segmenter import segment_lungs
from pneumetry.segmentation.model import Model, ModelManifest, TrainingScanFingerprint
from pneumetry.study.batch.discovery import discover_cases
from pneumetry.training.data import preparation
from pneumetry.training.data.cache import CachedValue, DiskArrayCache
from pneumetry.training.export import export_onnx
from pneumetry.training.loop import TrainingBudget, TrainingProgressCallback, train_concurrently
from pneumetry.training.networks.cyclegan import count_generator_inputs
from pneumetry.training.run import TrainingConfig, TrainingRunDirectory
from pneumetry.training.twin.domains import DomainSampler, DomainVolume, get_exclusion_reason
from pneumetry.training.twin.metrics import detect_training_failure
from pneumetry.training.twin.monitoring import MonitoredCycleGanTrainer
from pneumetry.training.twin.presets import TwinPreset
from pneumetry.training.twin.validation import TwinValidationExample, build_twin_validation_example

_MIN_STEPS = 2
#: The size of the blank image on which a generator is traced for export.
_TRACING_SIZE_PX = 32


@dataclass
class TwinTrainingData:
    """The usable scans of a run, in the order of their cases."""

    diseased_volumes: list[CachedValue[DomainVolume]] = field(default_factory=list)
    healthy_volumes: list[CachedValue[DomainVolume]] = field(default_factory=list)
    training_scans: list[TrainingScanFingerprint] = field(default_factory=list)
    held_out_cases: list[CaseListEntry] = field(default_factory=list)
    validation_examples: list[CachedValue[TwinValidationExample]] = field(default_factory=list)


@dataclass(frozen=True)
class _TrainingCase:
    volume: CachedValue[DomainVolume]
    fingerprint: TrainingScanFingerprint


@dataclass(frozen=True)
class _HeldOutCase:
    #: `None` if the case has no labelled lesion.
    example: CachedValue[TwinValidationExample] | None


def select_domain_cases(
    option_name: str,
    group_or_directory: str,
    cases: list[CaseListEntry],
    on_progress: TrainingProgressCallback,
) -> list[CaseListEntry]:
    """Return the `cases` in the group `group_or_directory`, or else the scans in that directory.

    If there are none, raise an `InputError` that names `option_name`.
    """
    domain_cases = [
        case for case in cases if case.group.casefold() == group_or_directory.casefold()
    ]
    if not domain_cases and Path(group_or_directory).is_dir():
        domain_cases = discover_cases(Path(group_or_directory), on_progress)
    if not domain_cases:
        groups = ", ".join(sorted({case.group for case in cases} - {""}))
        remedy = f"Its groups are: {groups}." if groups else "Pass one of those."
        raise InputError(
            f"`{option_name}=` is neither a directory of CT scans nor a group of the case list. "
            f"{remedy}",
            code="unknown_domain",
        )
    return domain_cases


def read_twin_training_data(
    diseased_cases: list[CaseListEntry],
    healthy_cases: list[CaseListEntry],
    preset: TwinPreset,
    config: TrainingConfig,
    cache: DiskArrayCache,
    on_progress: TrainingProgressCallback,
) -> TwinTrainingData:
    """Read and split the cases, and skip unsuitable scans. Raise if either domain is empty."""
    cases = diseased_cases + healthy_cases
    # Held-out cases serve only for scoring, which requires masks.
    has_masks = any(map(preparation.has_lesion_mask, diseased_cases))
    hold_out = config.hold_out or (None if has_masks else "none")
    _, held_out_cases = preparation.split_training_cases(cases, hold_out)
    lung_model = config.lung_model or Model()

    def prepare_case(case: CaseListEntry) -> _TrainingCase | _HeldOutCase | None:
        scan = preparation.read_case_scan(case)
        lungs = segment_lungs(scan, lung_model)
        if reason := get_exclusion_reason(scan, lungs, is_healthy=case in healthy_cases):
            on_progress(f"Not used: {case.id}: {reason}")
            return None
        if case in held_out_cases:
            example = build_twin_validation_example(case, scan, lungs, preset.spec)
            return _HeldOutCase(cache.store_value(example) if example else None)
        volume = cache.store_value(DomainVolume.from_scan(scan, lungs, preset.spec))
        return _TrainingCase(volume, preparation.build_scan_fingerprint(scan.sha256, lungs))

    # Results are collected in case order, on which the samples and the run's identity depend.
    data = TwinTrainingData()
    prepared_cases = preparation.map_cases(cases, prepare_case, on_progress)
    for case, prepared in zip(cases, prepared_cases, strict=True):
        if isinstance(prepared, _TrainingCase):
            volumes = data.healthy_volumes if case in healthy_cases else data.diseased_volumes
            volumes.append(prepared.volume)
            data.training_scans.append(prepared.fingerprint)
        elif isinstance(prepared, _HeldOutCase):
            data.held_out_cases.append(case)
            if prepared.example:
                data.validation_examples.append(prepared.example)

    for domain, volumes in (("sick", data.diseased_volumes), ("healthy", data.healthy_volumes)):
        if not volumes:
            raise InputError(
                f"No {domain} scan is left to train on. Supply thin-slice scans of whole lungs, or "
                "hold out fewer with `hold_out=`.",
                code="empty_domain",
            )
    if len({scan.sha256 for scan in data.training_scans}) < len(data.training_scans):
        on_progress("Warning: a scan is listed twice. Check that it is not both sick and healthy.")
    on_progress(
        f"Training on {len(data.diseased_volumes)} sick and {len(data.healthy_volumes)} healthy "
        f"scans; {len(data.held_out_cases)} held out"
    )
    return data


def train_twin(
    diseased_cases: list[CaseListEntry],
    healthy_cases: list[CaseListEntry],
    output_directory: Path,
    config: TrainingConfig,
    on_progress: TrainingProgressCallback,
    preset: TwinPreset,
) -> list[CaseListEntry]:
    """Write a twin model to `output_directory`, and return the held-out cases."""
    shared_paths = {case.image for case in diseased_cases} & {case.image for case in healthy_cases}
    if shared_paths:
        raise InputError(
            f"`sick=` and `healthy=` overlap in {len(shared_paths)} of their scans. "
            "Put each scan in only one of them.",
            code="overlapping_domains",
        )
    run = TrainingRunDirectory(output_directory)
    data = read_twin_training_data(
        diseased_cases, healthy_cases, preset, config, DiskArrayCache(output_directory), on_progress
    )
    scan_hashes = [scan.sha256 for scan in data.training_scans]
    run.start_run(config, scans=scan_hashes, preset=asdict(preset))
    trainer = MonitoredCycleGanTrainer(
        DomainSampler(data.diseased_volumes, preset, is_diseased=True),
        DomainSampler(data.healthy_volumes, preset, is_diseased=False),
        config.seed,
        config.device,
        output_directory / "progress",
        data.validation_examples,
    )
    budget = replace(config.budget or TrainingBudget(steps=preset.steps), min_steps=_MIN_STEPS)
    train_concurrently({"twin": trainer}, budget, run.checkpoint_directory, on_progress)

    evaluations = trainer.progress.history
    selected_index = max(index for index, row in enumerate(evaluations) if row["kept"])
    on_progress(f"Keeping the generators of step {evaluations[selected_index]['step']}.")
    if warning := detect_training_failure(evaluations[: selected_index + 1], fraction_spent=1):
        on_progress(f"Warning: {warning}. Train for longer, or on more scans.")
    _export_generators(trainer, output_directory)
    history = config.build_training_history(
        "twin",
        trainer,
        preset=asdict(preset),
        sick=len(data.diseased_volumes),
        healthy=len(data.healthy_volumes),
        kept=evaluations[selected_index],
    )
    specs = {"heal": preset.spec, "sicken": preset.spec}
    manifest = ModelManifest("twin", specs, "density", data.training_scans, {"twin": history})
    run.finalize_run(manifest)
    return data.held_out_cases


def _export_generators(trainer: MonitoredCycleGanTrainer, output_directory: Path) -> None:
    for name, generator in trainer.network.best.cpu().eval().items():
        channel_count = count_generator_inputs(trainer.spec, adds_lesions=name == "sicken")
        blank_images = np.zeros((1, channel_count, _TRACING_SIZE_PX, _TRACING_SIZE_PX), "f")
        export_onnx(generator, blank_images, output_directory / f"{name}.onnx")
