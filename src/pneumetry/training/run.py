"""The configuration and the output directory that every training command shares."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from pneumetry.errors import InputError
from pneumetry.segmentation.model import MANIFEST_FILENAME, Model, ModelManifest
from pneumetry.storage.atomic import write_atomically
from pneumetry.training.loop import NetworkTrainer, TrainingBudget

#: With fewer steps from random weights, a network's output is not worth measuring.
_MIN_STEPS_FROM_SCRATCH = 100


@dataclass(frozen=True)
class TrainingConfig:
    """The options that apply to every method."""

    #: `None` selects the method's default.
    budget: TrainingBudget | None = None
    seed: int = 0
    #: See `data.preparation.split_training_cases`.
    hold_out: str | None = None
    #: The model to fine-tune. Without one, networks start from random weights.
    start_from: Model | None = None
    #: The model that segments the lungs of cases without a lung mask.
    lung_model: Model | None = None
    #: "cpu", "cuda", or "auto", which is replaced by one of those on construction.
    device: str = "auto"

    def __post_init__(self) -> None:
        if self.device == "cuda" and not torch.cuda.is_available():
            raise InputError(
                "`device='cuda'` requires a GPU, and torch finds none. Use `device='cpu'`.",
                code="no_gpu",
            )
        if self.device == "auto":
            object.__setattr__(self, "device", "cuda" if torch.cuda.is_available() else "cpu")

    def resolve_budget(self) -> TrainingBudget:
        """Return the budget, with a minimum number of steps if training starts from scratch."""
        budget = self.budget or TrainingBudget()
        if self.start_from:
            return budget
        if budget.steps and budget.steps < _MIN_STEPS_FROM_SCRATCH:
            raise InputError(
                f"Training from random weights requires at least {_MIN_STEPS_FROM_SCRATCH} steps, "
                f"but got `steps={budget.steps}`. Increase it, or use `start_from=`.",
                code="too_few_steps",
            )
        return replace(budget, min_steps=_MIN_STEPS_FROM_SCRATCH)

    def load_initial_weights(self, network_name: str) -> dict[str, torch.Tensor] | None:
        """Return the network's weights in `start_from`, or `None` if that is not set."""
        if not self.start_from:
            return None
        path = self.start_from.folder / f"{network_name}.safetensors"
        if not path.exists():
            raise InputError(
                f"The starting model has no {path.name} to fine-tune. Omit `start_from=`, or pass "
                "a directory that `pneumetry train` wrote.",
                code="missing_initial_weights",
            )
        return load_file(path)

    def build_training_history(
        self, network_name: str, trainer: NetworkTrainer, **metadata: Any
    ) -> list[dict[str, Any]]:
        """Return the network's training stages for the manifest: `start_from`'s, then this run."""
        stages = self.start_from.manifest.training.get(network_name, []) if self.start_from else []
        stage = {
            "seed": self.seed,
            "steps": trainer.progress.steps,
            "minutes": round(trainer.progress.seconds / 60, 1),
            "device": self.device,
        }
        return [*stages, stage | metadata]


class TrainingRunDirectory:
    """An output directory: an unfinished run while it has checkpoints, and then a model.

    Construction writes nothing. It raises `InputError` unless `path` is absent, empty or an
    unfinished run.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint_directory = path / "checkpoints"
        self._identity_path = self.checkpoint_directory / "run.json"
        if (path / MANIFEST_FILENAME).exists():
            raise InputError(
                "The output directory contains a finished model. Choose another directory.",
                code="model_exists",
            )
        is_occupied = path.exists() and (path.is_file() or any(path.iterdir()))
        if is_occupied and not self._identity_path.exists():
            raise InputError(
                "The output path is a file, or a directory with files that are not a training "
                "run. Choose a new or empty directory.",
                code="output_not_empty",
            )

    def start_run(self, config: TrainingConfig, **settings: object) -> None:
        """Record the run's identity, or raise `InputError` if the directory has a different one.

        The identity is the seed, the hashes of the starting model, and `settings`. These must be
        JSON values, so that renaming a class cannot prevent a run from resuming.
        """
        start_hashes = config.start_from.hashes if config.start_from else None
        identity = json.dumps({"seed": config.seed, "start_from": start_hashes, **settings})
        if self._identity_path.exists() and self._identity_path.read_text() != identity:
            raise InputError(
                "The output directory contains an unfinished run with different cases, options or "
                "starting model. Repeat that command to resume it, or choose another directory.",
                code="different_training_run",
            )
        self.checkpoint_directory.mkdir(parents=True, exist_ok=True)
        self._identity_path.write_text(identity)

    def finalize_run(self, manifest: ModelManifest) -> None:
        """Write `manifest`, and delete the checkpoints."""
        save_manifest(manifest, self.path)
        shutil.rmtree(self.checkpoint_directory)


def save_manifest(manifest: ModelManifest, directory: Path) -> None:
    """Write `model.json` atomically. Its presence marks `directory` as a finished model."""
    with write_atomically(directory / MANIFEST_FILENAME) as temporary_path:
        temporary_path.write_text(manifest.to_json(), "utf-8")
