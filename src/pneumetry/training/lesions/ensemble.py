"""`pneumetry train ensemble`: the member networks, and the pattern network."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import cycle
from pathlib import Path

from pneumetry.errors import InputError
from pneumetry.io.case_list import CaseListEntry
from pneumetry.segmentation.model import Model, ModelManifest
from pneumetry.segmentation.preprocessing import SliceNetworkSpec
from pneumetry.training.data import preparation
from pneumetry.training.data.cache import DiskArrayCache
from pneumetry.training.lesions.sampler import LesionPatchConfig, build_lesion_sampler
from pneumetry.training.loop import TrainingProgressCallback, train_concurrently
from pneumetry.training.losses import SegmentationLoss
from pneumetry.training.networks.fpn import RESNET34_WIDTHS
from pneumetry.training.run import TrainingConfig, TrainingRunDirectory
from pneumetry.training.slice_trainer import NetworkHyperparameters, SliceNetworkTrainer

_IMAGENET_REPOSITORY, _IMAGENET_FILENAME = "timm/resnet34.a1_in1k", "model.safetensors"
_ARCHITECTURES = ("attention", "unet", "fpn")
_WINDOW_HU = (-1024, 600)
#: A network's seed is this times the run's seed, plus the network's index.
_SEED_STRIDE = 100

_PATTERN_HYPERPARAMETERS = NetworkHyperparameters(
    SegmentationLoss(second_output_weight=1), dropout=0.1
)
#: The pattern network draws cases with pattern labels this many times as often.
_PATTERN_SAMPLING_WEIGHT = 8
#: On a CPU, its steps cost several times a member's, so it gets this fraction of their steps.
_PATTERN_CPU_BUDGET_WEIGHT = 0.25


@dataclass(frozen=True)
class EnsembleMemberConfig:
    """The settings in which one member differs from the others."""

    hyperparameters: NetworkHyperparameters
    uses_clahe: bool
    #: It applies to the compact preset. The paper's members read one slice.
    context_mm: tuple[float, ...]


#: The paper does not specify how its five members differ. Three of these weight a false negative
#: above a false positive.
ENSEMBLE_MEMBER_CONFIGS = (
    EnsembleMemberConfig(
        NetworkHyperparameters(SegmentationLoss(tversky_weight=1.5)),
        uses_clahe=True,
        context_mm=(-7.5, -2.5, 0, 2.5, 7.5),
    ),
    EnsembleMemberConfig(
        NetworkHyperparameters(
            SegmentationLoss(tversky_weight=1.5, false_negative_weight=0.6), dropout=0.1
        ),
        uses_clahe=False,
        context_mm=(-5, -2.5, 0, 2.5, 5),
    ),
    EnsembleMemberConfig(
        NetworkHyperparameters(SegmentationLoss(), dropout=0.05, learning_rate_factor=0.7),
        uses_clahe=True,
        context_mm=(-10, -5, -2.5, 0, 2.5, 5, 10),
    ),
    EnsembleMemberConfig(
        NetworkHyperparameters(
            SegmentationLoss(
                cross_entropy_weight=0.2, tversky_weight=1.5, false_negative_weight=0.7
            ),
            learning_rate_factor=1.3,
        ),
        uses_clahe=False,
        context_mm=(-2.5, 0, 2.5),
    ),
    EnsembleMemberConfig(
        NetworkHyperparameters(
            SegmentationLoss(tversky_weight=1, false_negative_weight=0.6),
            dropout=0.05,
            learning_rate_factor=1.3,
        ),
        uses_clahe=False,
        context_mm=(-15, -7.5, -2.5, 0, 2.5, 7.5, 15),
    ),
)
DEFAULT_MEMBER_ARCHITECTURES = ("attention",) * len(ENSEMBLE_MEMBER_CONFIGS)


@dataclass(frozen=True)
class EnsemblePreset:
    """The sizes of an ensemble's networks and of their training patches."""

    member_spec: SliceNetworkSpec
    member_patch_config: LesionPatchConfig
    pattern_pixel_mm: float
    pattern_patch_config: LesionPatchConfig


_PAPER_PATCH_CONFIG = LesionPatchConfig(size_px=384, batch_size=8, elastic_mm=4, trim_percent=10)
ENSEMBLE_PRESETS = {
    "compact": EnsemblePreset(
        member_spec=SliceNetworkSpec(
            pixel_mm=1.4,
            slice_mm=2.5,
            context_mm=(0,),
            window_hu=_WINDOW_HU,
            detail_hu=(-1000, -550),
            sees_lungs=True,
            widths=(32, 48, 64, 96),
        ),
        member_patch_config=LesionPatchConfig(batch_size=12, elastic_mm=2),
        pattern_pixel_mm=1.0,
        pattern_patch_config=LesionPatchConfig(size_px=96, batch_size=8, elastic_mm=2),
    ),
    "paper": EnsemblePreset(
        member_spec=SliceNetworkSpec(
            pixel_mm=0.7,
            slice_mm=1.25,
            context_mm=(0,),
            window_hu=_WINDOW_HU,
            detail_hu=None,
            sees_lungs=True,
            widths=(64, 128, 256, 512, 1024),
            stem_stride=1,
        ),
        member_patch_config=_PAPER_PATCH_CONFIG,
        pattern_pixel_mm=0.7,
        pattern_patch_config=_PAPER_PATCH_CONFIG,
    ),
}


def train_ensemble(
    cases: list[CaseListEntry],
    output_directory: Path,
    config: TrainingConfig,
    on_progress: TrainingProgressCallback,
    *,
    preset: str = "compact",
    member_architectures: Sequence[str] = DEFAULT_MEMBER_ARCHITECTURES,
    imagenet_source: str | None = None,
    trim_percent: float | None = None,
    lesion_slices_only: bool = False,
) -> list[CaseListEntry]:
    """Write an ensemble to `output_directory`, and return the held-out cases.

    `imagenet_source` is the path of ResNet34's weights, or "download". `trim_percent` and
    `lesion_slices_only` override the preset's `LesionPatchConfig`.
    """
    run = TrainingRunDirectory(output_directory)
    budget = config.resolve_budget()
    ensemble_preset = ENSEMBLE_PRESETS[preset]
    specs = build_ensemble_specs(ensemble_preset, member_architectures)
    if config.start_from:
        specs = {name: config.start_from.spec(name) for name in config.start_from.manifest.networks}
    training_cases, held_out_cases = preparation.split_training_cases(cases, config.hold_out)
    if not any(map(preparation.has_lesion_mask, training_cases)):
        raise InputError(
            "No training case has a lesion mask. Fill in the lesions or patterns column, or "
            "hold out fewer cases with `hold_out=`.",
            code="no_training_masks",
        )
    imagenet_weights_path = _resolve_imagenet_path(imagenet_source)
    lung_model = config.lung_model or Model()
    training_set, held_out_set = preparation.prepare_training_cases(
        _select_labeled_cases(training_cases),
        _select_labeled_cases(held_out_cases),
        specs["member-1"],
        lung_model,
        DiskArrayCache(output_directory),
        on_progress,
    )
    pattern_method = preparation.choose_pattern_method(training_set, on_progress)
    if not preparation.has_lesion_labels(training_set):
        raise preparation.EmptyLesionMasksError
    if pattern_method == "density" or not (imagenet_weights_path or config.start_from):
        specs.pop("patterns", None)
        if pattern_method == "network":
            on_progress("Without ImageNet's weights, the members classify the patterns.")

    examples = [prepared.example for prepared in training_set]
    held_out_examples = [prepared.example for prepared in held_out_set]
    trainers = {}
    for index, (name, spec) in enumerate(specs.items()):
        hyperparameters, patch_config = _get_network_settings(name, index, ensemble_preset)
        patch_config = replace(patch_config, lesion_slices_only=lesion_slices_only)
        if trim_percent is not None:
            patch_config = replace(patch_config, trim_percent=trim_percent)
        sampler = build_lesion_sampler(examples, spec, patch_config)
        if sampler is None:
            raise InputError(
                f"No slice is left to train on with `trim_percent={patch_config.trim_percent:g}`. "
                "Reduce it.",
                code="no_training_slices",
            )
        trainers[name] = SliceNetworkTrainer(
            name,
            hyperparameters,
            sampler,
            build_lesion_sampler(held_out_examples, spec, patch_config),
            config,
            seed=_SEED_STRIDE * config.seed + index,
            imagenet_weights_path=imagenet_weights_path,
        )
    if "patterns" in trainers and budget.steps and config.device == "cpu":
        trainers["patterns"].budget_weight = _PATTERN_CPU_BUDGET_WEIGHT
    run.start_run(
        config,
        cases=preparation.hash_prepared_cases(training_set),
        specs={name: asdict(spec) for name, spec in specs.items()},
        slices=(trim_percent, lesion_slices_only),
    )
    train_concurrently(trainers, budget, run.checkpoint_directory, on_progress)

    label_counts = preparation.count_label_kinds(training_set)
    histories = {}
    for name, trainer in trainers.items():
        trainer.export_network(output_directory)
        histories[name] = config.build_training_history(name, trainer, cases=label_counts)
    scans = preparation.collect_training_scans(training_set, lung_model, [config.start_from])
    run.finalize_run(ModelManifest("ensemble", specs, pattern_method, scans, histories))
    return held_out_cases


def build_ensemble_specs(
    preset: EnsemblePreset, architectures: Sequence[str]
) -> dict[str, SliceNetworkSpec]:
    """Return the specs of "member-1" onwards, one for each architecture, and of "patterns"."""
    if len(architectures) < 2 or not set(architectures) <= set(_ARCHITECTURES):
        raise InputError(
            f"`members=` takes two or more of {', '.join(_ARCHITECTURES)}, separated by commas, "
            f"but got {','.join(architectures)!r}.",
            code="invalid_members",
        )
    specs = {}
    members = zip(architectures, cycle(ENSEMBLE_MEMBER_CONFIGS))
    for member_number, (architecture, member_config) in enumerate(members, 1):
        spec = replace(
            preset.member_spec, architecture=architecture, clahe=member_config.uses_clahe
        )
        if preset is ENSEMBLE_PRESETS["compact"]:
            spec = replace(spec, context_mm=member_config.context_mm)
        specs[f"member-{member_number}"] = _to_fpn_spec(spec) if architecture == "fpn" else spec
    specs["patterns"] = replace(
        _to_fpn_spec(preset.member_spec),
        pixel_mm=preset.pattern_pixel_mm,
        detail_hu=(-700, 100),
        clahe=True,
        sees_lungs=False,
    )
    return specs


def _to_fpn_spec(spec: SliceNetworkSpec) -> SliceNetworkSpec:
    return replace(spec, architecture="fpn", widths=RESNET34_WIDTHS, stem_stride=4)


def _select_labeled_cases(cases: list[CaseListEntry]) -> list[CaseListEntry]:
    return [case for case in cases if preparation.has_lesion_mask(case) or case.is_lesion_free]


def _get_network_settings(
    name: str, index: int, preset: EnsemblePreset
) -> tuple[NetworkHyperparameters, LesionPatchConfig]:
    if name == "patterns":
        patch_config = replace(preset.pattern_patch_config, pattern_weight=_PATTERN_SAMPLING_WEIGHT)
        return _PATTERN_HYPERPARAMETERS, patch_config
    member_config = ENSEMBLE_MEMBER_CONFIGS[index % len(ENSEMBLE_MEMBER_CONFIGS)]
    return member_config.hyperparameters, preset.member_patch_config


def _resolve_imagenet_path(source: str | None) -> Path | None:
    """Return `source` as a path or, if it is "download", the file from Hugging Face."""
    if source != "download":
        return Path(source) if source else None
    from huggingface_hub import constants, hf_hub_download

    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        return Path(hf_hub_download(_IMAGENET_REPOSITORY, _IMAGENET_FILENAME))
    except Exception:  # The errors of the hub and of its HTTP client share no narrower base.
        raise InputError(
            f"{_IMAGENET_REPOSITORY}/{_IMAGENET_FILENAME} could not be downloaded from Hugging "
            "Face. Download it manually, and pass its path as `imagenet=`.",
            code="imagenet_download_failed",
        ) from None
