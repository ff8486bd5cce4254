"""`pneumetry train unet`: the chest, lung and lesion networks of the default method.

With a teacher, the lesion network also learns from that ensemble's probabilities.
"""

import shutil
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.resampling import resize_volume
from pneumetry.io.case_list import CaseListEntry
from pneumetry.segmentation.chest_network import ChestNetworkSpec
from pneumetry.segmentation.lesions.ensemble import get_ensemble_members
from pneumetry.segmentation.model import Model, ModelManifest
from pneumetry.segmentation.preprocessing import SliceNetworkSpec
from pneumetry.training.batch_trainer import SampledBatchTrainer
from pneumetry.training.data import preparation
from pneumetry.training.data.cache import CachedValue, DiskArrayCache
from pneumetry.training.data.examples import (
    LABEL_SCALE,
    LESION_CHANNEL,
    LUNG_CHANNEL,
    TrainingExample,
)
from pneumetry.training.lesions.sampler import build_lesion_sampler
from pneumetry.training.loop import TrainingProgressCallback, train_concurrently
from pneumetry.training.losses import SegmentationLoss
from pneumetry.training.lungs.chest_examples import has_sufficient_lung_height
from pneumetry.training.lungs.chest_sampler import build_chest_sampler
from pneumetry.training.lungs.chest_trainer import ChestTrainer
from pneumetry.training.lungs.slice_sampler import build_lung_slice_sampler
from pneumetry.training.run import TrainingConfig, TrainingRunDirectory
from pneumetry.training.slice_trainer import NetworkHyperparameters, SliceNetworkTrainer

UNET_NETWORK_SPECS = {
    "lungs": SliceNetworkSpec(
        pixel_mm=2.0,
        slice_mm=2.5,
        # A long context distinguishes the dome of the liver from nonaerated lung.
        context_mm=(-30, -14, -5, 0, 5, 15, 35),
        window_hu=(-1024, 400),
        detail_hu=(-200, 200),
        sees_lungs=False,
        widths=(16, 32, 48, 64, 96),
    ),
    "lesions": SliceNetworkSpec(
        pixel_mm=1.4,
        slice_mm=2.5,
        context_mm=(-7.5, -2.5, 0, 2.5, 7.5),
        window_hu=(-1024, 400),
        detail_hu=(-1000, -550),
        sees_lungs=True,
        widths=(24, 40, 64, 96),
    ),
}
UNET_HYPERPARAMETERS = NetworkHyperparameters(SegmentationLoss(dice_weight=1.5))
UNET_NETWORK_NAMES = ("chest", *UNET_NETWORK_SPECS)


def train_unet(
    cases: list[CaseListEntry],
    output_directory: Path,
    config: TrainingConfig,
    on_progress: TrainingProgressCallback,
    *,
    teacher: Model | None = None,
    networks: Collection[str] | None = None,
) -> list[CaseListEntry]:
    """Write a U-Net model to `output_directory`, and return the held-out cases.

    Train `networks`, or by default each network that the cases have labels for. Copy the others
    from `config.lung_model`, `config.start_from` or the bundled model. `teacher` is an ensemble
    to distil into the lesion network.
    """
    run = TrainingRunDirectory(output_directory)
    budget = config.resolve_budget()
    training_cases, held_out_cases = preparation.split_training_cases(cases, config.hold_out)
    trained_names = _select_networks_to_train(training_cases, config, teacher, networks)
    base_model = config.start_from or Model()
    lung_model = config.lung_model or base_model
    specs: dict[str, Any] = dict(UNET_NETWORK_SPECS)
    if config.start_from:
        specs = {name: config.start_from.spec(name) for name in specs}
    training_set, held_out_set = preparation.prepare_training_cases(
        training_cases,
        held_out_cases,
        specs["lesions"],
        None if "lungs" in trained_names else lung_model,
        DiskArrayCache(output_directory),
        on_progress,
    )
    examples = [prepared.example for prepared in training_set]
    held_out_examples = [prepared.example for prepared in held_out_set]
    if not (teacher or preparation.has_lesion_labels(training_set)):
        trained_names.discard("lesions")
    if not any(has_sufficient_lung_height(example.load_value()) for example in examples):
        trained_names.discard("chest")
    if not trained_names:
        raise preparation.EmptyLesionMasksError
    run.start_run(
        config,
        cases=preparation.hash_prepared_cases(training_set),
        teacher=teacher.hashes if teacher else None,
        networks=sorted(trained_names),
    )

    trainers: dict[str, SampledBatchTrainer] = {}
    initial_models: dict[str, Model | None] = dict.fromkeys(
        sorted(trained_names), config.start_from
    )
    if "chest" in trained_names:
        initial_model = _select_initial_chest_model(config.start_from, is_requested=bool(networks))
        initial_models["chest"] = initial_model
        chest_trainer = _build_chest_trainer(examples, held_out_examples, initial_model, config)
        trainers["chest"] = chest_trainer
        specs["chest"] = chest_trainer.spec
    if "lungs" in trained_names:
        trainers["lungs"] = _build_slice_trainer(
            "lungs", specs["lungs"], examples, held_out_examples, config
        )
    if "lesions" in trained_names:
        if teacher:
            on_progress("Labelling the cases with the teacher")
            label_example = partial(apply_pseudo_labels, teacher=teacher)
            examples = [example.map_value(label_example) for example in examples]
        trainers["lesions"] = _build_slice_trainer(
            "lesions", specs["lesions"], examples, held_out_examples, config
        )
    fallback_models = {"chest": lung_model, "lungs": lung_model, "lesions": base_model}
    copied_models = {
        name: model
        for name, model in fallback_models.items()
        if name not in trained_names and name in model.onnx
    }
    for name in copied_models:
        on_progress(f"The network for {name} is copied, not trained.")
    train_concurrently(trainers, budget, run.checkpoint_directory, on_progress)

    label_counts = preparation.count_label_kinds(training_set)
    histories = {}
    for name, trainer in trainers.items():
        trainer.export_network(output_directory)
        network_config = replace(config, start_from=initial_models[name])
        histories[name] = network_config.build_training_history(name, trainer, cases=label_counts)
    for name, model in copied_models.items():
        for filename in (f"{name}.onnx", f"{name}.safetensors"):
            shutil.copyfile(model.folder / filename, output_directory / filename)
        specs[name] = model.manifest.networks[name]
        histories[name] = model.manifest.training[name]
    pattern_method = base_model.manifest.patterns
    if "lesions" in trainers:
        pattern_method = preparation.choose_pattern_method(training_set, on_progress)
    manifest = ModelManifest("unet", specs, pattern_method, [], histories)
    source_models = [teacher, *initial_models.values(), *copied_models.values()]
    training_scans = preparation.collect_training_scans(
        training_set, Model(output_directory, manifest), source_models
    )
    run.finalize_run(replace(manifest, trained_on=training_scans))
    return held_out_cases


def _select_networks_to_train(
    training_cases: list[CaseListEntry],
    config: TrainingConfig,
    teacher: Model | None,
    requested_names: Collection[str] | None,
) -> set[str]:
    """Return the names of the requested networks for which the case list has labels."""
    if unknown_names := set(requested_names or ()) - set(UNET_NETWORK_NAMES):
        raise InputError(
            f"`networks=` has the unknown network {min(unknown_names)!r}. "
            f"Choose from: {', '.join(UNET_NETWORK_NAMES)}.",
            code="unknown_network",
        )
    has_effusion_masks = any(case.effusion for case in training_cases)
    is_trainable = {
        "chest": bool(requested_names) or (not config.lung_model and has_effusion_masks),
        "lungs": not config.lung_model and any(map(preparation.has_lung_mask, training_cases)),
        "lesions": bool(teacher) or any(map(preparation.has_lesion_mask, training_cases)),
    }
    trained_names = {name for name in requested_names or UNET_NETWORK_NAMES if is_trainable[name]}
    if not trained_names:
        raise InputError(
            "No training case has a mask. Fill in the lesions, patterns, lungs or effusion column, "
            "or hold out fewer cases with `hold_out=`.",
            code="no_training_masks",
        )
    return trained_names


def _select_initial_chest_model(start_from: Model | None, *, is_requested: bool) -> Model | None:
    """Return the model whose chest network to fine-tune, or `None` for random weights.

    Training from scratch takes an hour, so it happens only if the network is requested by name.
    """
    if start_from and start_from.chest:
        return start_from
    return None if is_requested else Model()


def _build_chest_trainer(
    examples: list[CachedValue[TrainingExample]],
    held_out_examples: list[CachedValue[TrainingExample]],
    initial_model: Model | None,
    config: TrainingConfig,
) -> ChestTrainer:
    spec = initial_model.manifest.networks["chest"] if initial_model else ChestNetworkSpec()
    sampler = build_chest_sampler(examples, spec)
    assert sampler is not None
    held_out_sampler = build_chest_sampler(held_out_examples, spec)
    weights_path = initial_model.folder / "chest.safetensors" if initial_model else None
    return ChestTrainer(sampler, held_out_sampler, weights_path, config.seed, config.device)


def _build_slice_trainer(
    name: str,
    spec: SliceNetworkSpec,
    examples: list[CachedValue[TrainingExample]],
    held_out_examples: list[CachedValue[TrainingExample]],
    config: TrainingConfig,
) -> SliceNetworkTrainer:
    build_sampler = build_lesion_sampler if name == "lesions" else build_lung_slice_sampler
    sampler = build_sampler(examples, spec)
    assert sampler is not None
    held_out_sampler = build_sampler(held_out_examples, spec)
    return SliceNetworkTrainer(
        name, UNET_HYPERPARAMETERS, sampler, held_out_sampler, config, seed=config.seed
    )


def apply_pseudo_labels(example: TrainingExample, teacher: Model) -> TrainingExample:
    """Return `example` with lesion labels from the mean of the members of `teacher`.

    An unlabelled case takes the teacher's labels, and an outlined case the mean of those and its
    own. A lesion-free case, or one with pattern labels, keeps its labels.
    """
    if example.lesion_label_kind == "none":
        return example
    members = get_ensemble_members(teacher)
    labels = example.labels.copy()
    hu, spacing_mm = members[0].spec.resample_volume(example.hu, example.spacing_mm)
    lung = resize_volume(labels[:, LUNG_CHANNEL], hu.shape) / LABEL_SCALE
    total = sum(member.predict_probabilities(hu, spacing_mm[0], lung)[0] for member in members)
    probability = resize_volume(np.asarray(total / len(members)), example.hu.shape)
    pseudo_labels = probability * labels[:, LUNG_CHANNEL]
    if example.lesion_label_kind == "unknown":
        labels[:, LESION_CHANNEL] = pseudo_labels.round()
        return replace(example, labels=labels, lesion_label_kind="pseudo")
    if example.lesion_label_kind == "outlined":
        labels[:, LESION_CHANNEL] = ((pseudo_labels + labels[:, LESION_CHANNEL]) / 2).round()
    return replace(example, labels=labels)
