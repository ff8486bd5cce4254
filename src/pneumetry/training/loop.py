"""The training loop: its budget, learning rate schedule, mixed precision and checkpoints."""

import json
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from pneumetry.imaging.threads import get_core_count
from pneumetry.storage.atomic import write_atomically

#: A function that is called with each line of progress.
TrainingProgressCallback = Callable[[str], None]

_WARM_UP_STEPS = 20
_CHECKPOINT_INTERVAL_S = 30
#: The reported loss is a moving average over about this many steps.
_LOSS_AVERAGING_STEPS = 100


@dataclass
class TrainingProgress:
    """The state of a run. The field names are keys of a checkpoint's metadata."""

    steps: int = 0
    seconds: float = 0
    loss: float = 0
    #: A row of metrics from each evaluation.
    history: list[dict[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class TrainingBudget:
    """The length of a run: `steps` if that is set, and otherwise `minutes`."""

    minutes: float = 30
    steps: int | None = None
    #: A budget in minutes is extended until this many steps have run.
    min_steps: int = 1

    @classmethod
    def from_options(cls, minutes: float | None, steps: int | None) -> "TrainingBudget | None":
        """Return the budget that the options specify, or `None` if neither is set."""
        return cls(minutes or cls.minutes, steps) if minutes or steps else None

    def compute_fraction_spent(self, progress: TrainingProgress) -> float:
        """Return the fraction of the budget that `progress` has used. It can exceed 1."""
        if self.steps:
            return progress.steps / self.steps
        return min(progress.seconds / 60 / self.minutes, progress.steps / self.min_steps)

    def scale_by(self, fraction: float) -> "TrainingBudget":
        """Return `fraction` of this budget, with at least one step."""
        steps = self.steps and max(round(self.steps * fraction), 1)
        min_steps = max(round(self.min_steps * fraction), 1)
        return TrainingBudget(self.minutes * fraction, steps, min_steps)


def has_crossed_interval(previous_fraction: float, fraction: float, interval_count: int) -> bool:
    """Return whether the fractions are in different ones of `interval_count` equal intervals."""
    return int(previous_fraction * interval_count) != int(fraction * interval_count)


def get_half_precision_dtype(device: str) -> torch.dtype | None:
    """Return the 16-bit type that `device` supports natively, or `None` if it has none."""
    if device == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None


def to_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """Return a 4D or 5D `tensor` in the layout that convolves fastest, and any other as it is."""
    formats_by_ndim = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.to(memory_format=formats_by_ndim.get(tensor.ndim, torch.preserve_format))


class NetworkTrainer(ABC):
    """The base of every trainer.

    A batch depends only on the seed and the step, so a resumed run draws the same batches as an
    uninterrupted one.
    """

    #: The learning rate falls linearly to zero over this final fraction of the budget.
    decay_fraction = 0.7
    #: Set by the subclass. Together they hold every trainable parameter.
    optimizers: list[torch.optim.Optimizer]
    #: This trainer's relative share of the budget in `train_concurrently`.
    budget_weight = 1.0

    def __init__(self, network: torch.nn.Module, seed: int, device: str) -> None:
        self.network = network.to(device)._apply(to_channels_last)
        self.seed = seed
        self.device = device
        self.progress = TrainingProgress()
        self._half_dtype = get_half_precision_dtype(device)
        self._scaler = torch.GradScaler(device, enabled=self._half_dtype == torch.float16)

    @abstractmethod
    def train_step(self, rng: np.random.Generator, fraction_spent: float) -> float:
        """Update the weights from one batch, and return its loss."""

    def on_step_end(self, previous_fraction_spent: float, fraction_spent: float) -> str | None:
        """Return the suffix of this step's progress line, or `None` to report no line.

        It is called after each step, in evaluation mode and without gradients.
        """
        return None

    def on_training_start(self) -> None:  # noqa: B027
        """Acquire resources. It is called before any trainer's thread starts, so it may fork."""

    def on_training_end(self) -> None:  # noqa: B027
        """Release resources. It is called after the last step."""

    def to_tensor(self, array: np.ndarray) -> torch.Tensor:
        """Return `array` on the training device, in channels-last layout."""
        return to_channels_last(torch.from_numpy(array).to(self.device))

    def use_autocast(self) -> torch.autocast:
        """Return a context that computes in 16 bits, if the device supports that natively."""
        return torch.autocast(self.device, self._half_dtype, enabled=self._half_dtype is not None)

    def apply_gradients(
        self, loss: torch.Tensor, optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        """Backpropagate `loss`, and step each of `optimizers`."""
        for optimizer in optimizers:
            optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        for optimizer in optimizers:
            self._scaler.step(optimizer)
        self._scaler.update()

    def run_training_loop(
        self,
        budget: TrainingBudget,
        checkpoint_path: Path,
        on_progress: TrainingProgressCallback,
        stop_event: threading.Event,
    ) -> None:
        """Train until `budget` is spent or `stop_event` is set, and then save a checkpoint."""
        progress = self.progress
        next_checkpoint_s = progress.seconds + _CHECKPOINT_INTERVAL_S
        fraction_spent = budget.compute_fraction_spent(progress)
        while fraction_spent < 1 and not stop_event.is_set():
            self._run_timed_step(fraction_spent)
            previous_fraction_spent = fraction_spent
            fraction_spent = min(budget.compute_fraction_spent(progress), 1)
            self.network.eval()
            with torch.no_grad():
                suffix = self.on_step_end(previous_fraction_spent, fraction_spent)
            if suffix is not None:
                status = f"{fraction_spent:4.0%}  step {progress.steps}  loss {progress.loss:.3f}"
                on_progress(status + suffix)
            if progress.seconds > next_checkpoint_s:
                next_checkpoint_s = progress.seconds + _CHECKPOINT_INTERVAL_S
                self._save_checkpoint(checkpoint_path)
        self.on_training_end()
        self._save_checkpoint(checkpoint_path)

    def _run_timed_step(self, fraction_spent: float) -> None:
        """Set the learning rates, run `train_step`, and update `progress`."""
        progress = self.progress
        start_s = time.monotonic()
        warm_up_factor = (progress.steps + 1) / _WARM_UP_STEPS
        decay_factor = (1 - fraction_spent) / self.decay_fraction
        learning_rate_factor = min(warm_up_factor, decay_factor, 1)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate_factor * optimizer.defaults["lr"]
        self.network.train()
        loss = self.train_step(np.random.default_rng([self.seed, progress.steps]), fraction_spent)
        progress.steps += 1
        progress.loss += (loss - progress.loss) / min(progress.steps, _LOSS_AVERAGING_STEPS)
        progress.seconds += time.monotonic() - start_s

    def _save_checkpoint(self, checkpoint_path: Path) -> None:
        """Write weights as "network/NAME", and optimizer state as "OPTIMIZER/PARAMETER/NAME"."""
        tensors = {f"network/{name}": tensor for name, tensor in self.network.state_dict().items()}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for parameter_index, state in optimizer.state_dict()["state"].items():
                for name, tensor in state.items():
                    tensors[f"{optimizer_index}/{parameter_index}/{name}"] = tensor
        with write_atomically(checkpoint_path) as temporary_path:
            save_file(
                {name: tensor.contiguous() for name, tensor in tensors.items()},
                temporary_path,
                {"progress": json.dumps(asdict(self.progress))},
            )

    def load_checkpoint(self, checkpoint_path: Path) -> None:
        """Restore the weights, the optimizers' state and `progress`."""
        with safe_open(checkpoint_path, "pt") as checkpoint:
            self.progress = TrainingProgress(**json.loads(checkpoint.metadata()["progress"]))
        weights = {}
        state_dicts = [optimizer.state_dict() for optimizer in self.optimizers]
        for key, tensor in load_file(checkpoint_path).items():
            prefix, name = key.split("/", 1)
            if prefix == "network":
                weights[name] = tensor
                continue
            parameter_index, name = name.split("/")
            state = state_dicts[int(prefix)]["state"].setdefault(int(parameter_index), {})
            # Fused Adam requires its state in the same memory format as the weights.
            state[name] = to_channels_last(tensor)
        self.network.load_state_dict(weights)
        for optimizer, state_dict in zip(self.optimizers, state_dicts, strict=True):
            optimizer.load_state_dict(state_dict)


def train_concurrently(
    trainers: Mapping[str, NetworkTrainer],
    budget: TrainingBudget,
    checkpoint_directory: Path,
    on_progress: TrainingProgressCallback,
) -> None:
    """Run `trainers` in threads, resuming each from its checkpoint if it has one.

    Small networks train faster on a core each than in turn on all cores. A budget in minutes is
    the total for all trainers, and one in steps applies to each.
    """
    stop_event = threading.Event()
    worker_count = min(len(trainers), get_core_count())
    if not budget.steps:
        total_weight = sum(trainer.budget_weight for trainer in trainers.values())
        budget = replace(budget, minutes=budget.minutes * min(worker_count / total_weight, 1))

    checkpoint_paths = {name: checkpoint_directory / f"{name}.safetensors" for name in trainers}
    for name, trainer in trainers.items():
        if checkpoint_paths[name].exists():
            trainer.load_checkpoint(checkpoint_paths[name])
            on_progress(f"{name:9}resuming at step {trainer.progress.steps}")
        trainer.on_training_start()

    def run_trainer(name: str, trainer: NetworkTrainer) -> None:
        torch.set_num_threads(get_core_count() // worker_count if trainer.device == "cpu" else 1)
        torch.set_flush_denormal(True)
        trainer.run_training_loop(
            budget.scale_by(trainer.budget_weight),
            checkpoint_paths[name],
            lambda line: on_progress(f"{name:9}{line}"),
            stop_event,
        )

    with ThreadPoolExecutor(worker_count) as executor:
        futures = [executor.submit(run_trainer, *item) for item in trainers.items()]
        try:
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            stop_event.set()  # Also on Ctrl-C, so that each trainer saves a checkpoint.
    for future in futures:
        future.result()
