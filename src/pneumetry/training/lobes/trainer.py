"""`pneumetry train lobes`: the lobe network, from lobe maps with or without their scans."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

from pneumetry.errors import InputError
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.io.case_list import CaseListEntry
from pneumetry.io.masks import read_lobe_mask, read_lung_mask, read_standalone_lobe_map
from pneumetry.segmentation.lobes.segmenter import load_lobe_network, segment_lobes
from pneumetry.segmentation.lungs.segmenter import segment_lungs
from pneumetry.segmentation.model import Model, ModelManifest, TrainingScanFingerprint
from pneumetry.segmentation.preprocessing import LobeNetworkSpec
from pneumetry.training.batch_trainer import SampledBatchTrainer
from pneumetry.training.data import preparation
from pneumetry.training.data.cache import CachedValue, DiskArrayCache
from pneumetry.training.lobes.examples import LobeExample, build_lobe_examples
from pneumetry.training.lobes.sampler import LobeSampler
from pneumetry.training.loop import TrainingProgressCallback, train_concurrently
from pneumetry.training.losses import SegmentationLoss
from pneumetry.training.networks.compact_unet import LobeUNet
from pneumetry.training.optimizers import build_optimizers
from pneumetry.training.run import TrainingConfig, TrainingRunDirectory

DEFAULT_LOBE_SPEC = LobeNetworkSpec(shape=(128, 96, 64), widths=(16, 32, 48, 80))
_LOSS_FUNCTION = SegmentationLoss(second_output_weight=0.8)
_FINE_TUNING_LEARNING_RATE_FACTOR = 0.4
#: The starting model labels no scan with thicker slices than this.
_MAX_MODEL_LABELED_SLICE_MM = 3.3

# The sources of examples. These strings are keys in `model.json`.
_MAP_ONLY = "lungs without a scan"
_LABELED = "lungs labelled"
_MODEL_LABELED = "lungs model-labelled"


class LobeTrainer(SampledBatchTrainer):
    """Trains the lobe network, from `config.start_from` or else from random weights."""

    freeze_batch_norm_fraction = 0.85

    def __init__(
        self, sampler: LobeSampler, held_out_sampler: LobeSampler | None, config: TrainingConfig
    ) -> None:
        torch.manual_seed(config.seed)
        network = LobeUNet(sampler.spec)
        if weights := config.load_initial_weights("lobes"):
            network.load_state_dict(weights)
        super().__init__("lobes", network, sampler, held_out_sampler, config.seed, config.device)
        learning_rate_factor = _FINE_TUNING_LEARNING_RATE_FACTOR if weights else 1
        self.optimizers = build_optimizers(network, learning_rate_factor)

    def compute_loss(self, output: torch.Tensor, labels: list[torch.Tensor]) -> torch.Tensor:
        """Return the 2D segmentation loss, with each volume's rows and columns as one axis."""
        return _LOSS_FUNCTION(*(tensor.flatten(3) for tensor in (output.float(), *labels)))


@dataclass(frozen=True)
class _PreparedLobeCase:
    """The usable lungs of one case."""

    source: str
    examples: list[CachedValue[LobeExample]]
    #: `None` unless a scan contributes an example.
    fingerprint: TrainingScanFingerprint | None = None


def train_lobes(
    cases: list[CaseListEntry],
    output_directory: Path,
    config: TrainingConfig,
    on_progress: TrainingProgressCallback,
) -> list[CaseListEntry]:
    """Write a lobe model to `output_directory`, and return the held-out cases with scan and lobes.

    If `config.start_from` is set, it labels the training scans that have no lobe mask.
    """
    run = TrainingRunDirectory(output_directory)
    budget = config.resolve_budget()
    training_cases, held_out_cases = preparation.split_training_cases(cases, config.hold_out)
    if not any(case.lobes for case in training_cases):
        raise InputError(
            "No training case has a lobe mask. Fill in the lobes column, or hold out fewer cases "
            "with `hold_out=`.",
            code="no_training_masks",
        )
    training_cases = [case for case in training_cases if case.lobes or config.start_from]
    held_out_cases = [case for case in held_out_cases if case.lobes]
    cache = DiskArrayCache(output_directory)
    prepared_cases = preparation.map_cases(
        training_cases + held_out_cases,
        lambda case: _prepare_case(case, config, cache),
        on_progress,
    )
    training_set = prepared_cases[: len(training_cases)]
    held_out_set = prepared_cases[len(training_cases) :]
    lung_counts = _count_lungs_by_source(training_set)
    preparation.report_label_counts(lung_counts, _count_lungs_by_source(held_out_set), on_progress)
    if not (lung_counts[_MAP_ONLY] or lung_counts[_LABELED]):
        raise InputError(
            "No training case has a lung with all of its lobes and the upper lobe highest. Check "
            "the codes and the orientation of the masks.",
            code="no_complete_lobes",
        )
    examples = [example for prepared in training_set for example in prepared.examples]
    run.start_run(config, cases=_hash_examples(examples))

    spec = load_lobe_network(config.start_from).spec if config.start_from else DEFAULT_LOBE_SPEC
    held_out_examples = [example for prepared in held_out_set for example in prepared.examples]
    held_out_sampler = LobeSampler(held_out_examples, spec) if held_out_examples else None
    trainer = LobeTrainer(LobeSampler(examples, spec), held_out_sampler, config)
    train_concurrently({"lobes": trainer}, budget, run.checkpoint_directory, on_progress)

    trainer.export_network(output_directory)
    new_scans = [prepared.fingerprint for prepared in training_set if prepared.fingerprint]
    scans = preparation.merge_training_scans([config.start_from], new_scans)
    histories = {"lobes": config.build_training_history("lobes", trainer, cases=lung_counts)}
    run.finalize_run(ModelManifest("lobes", {"lobes": spec}, "density", scans, histories))
    return [case for case in held_out_cases if case.has_scan]


def _prepare_case(
    case: CaseListEntry, config: TrainingConfig, cache: DiskArrayCache
) -> _PreparedLobeCase:
    if not case.has_scan:
        assert case.lobes
        examples = build_lobe_examples(read_standalone_lobe_map(case.lobes))
        return _PreparedLobeCase(_MAP_ONLY, [cache.store_value(example) for example in examples])
    scan = preparation.read_case_scan(case)
    if not case.lobes and scan.grid.axial_spacing_mm[0] > _MAX_MODEL_LABELED_SLICE_MM:
        return _PreparedLobeCase(_MODEL_LABELED, [])
    predicted_lungs = segment_lungs(scan, config.lung_model or Model())
    if case.lobes:
        examples = build_lobe_examples(read_lobe_mask(case.lobes, scan), scan)
    else:
        assert config.start_from
        lungs = read_lung_mask(case.lungs, scan) if case.lungs else predicted_lungs
        examples = _build_model_labeled_examples(scan, lungs, config.start_from)
    return _PreparedLobeCase(
        _LABELED if case.lobes else _MODEL_LABELED,
        [cache.store_value(example) for example in examples],
        preparation.build_scan_fingerprint(scan.sha256, predicted_lungs) if examples else None,
    )


def _build_model_labeled_examples(scan: Scan, lungs: LabelMap, model: Model) -> list[LobeExample]:
    """Return examples of the lungs in which a visible fissure confirms the boundary of `model`."""
    segmentation = segment_lobes(scan, lungs, load_lobe_network(model))
    if not segmentation:
        return []
    examples = build_lobe_examples(segmentation.labels, scan)
    return [example for example in examples if example.side not in segmentation.estimated_sides]


def _count_lungs_by_source(prepared_cases: list[_PreparedLobeCase]) -> dict[str, int]:
    counts = Counter(prepared.source for prepared in prepared_cases for _ in prepared.examples)
    return {source: counts[source] for source in (_MAP_ONLY, _LABELED, _MODEL_LABELED)}


def _hash_examples(examples: list[CachedValue[LobeExample]]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(example.load_value().distances_mm.tobytes())
    return digest.hexdigest()
