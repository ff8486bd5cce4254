"""The trainer of one supervised network, on the batches of a sampler."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pneumetry.training.data.loader import BatchSampler, DataEchoingLoader
from pneumetry.training.export import export_quantized_onnx, save_weights
from pneumetry.training.loop import NetworkTrainer, has_crossed_interval, to_channels_last

#: The number of times that a run reports its losses.
_REPORT_COUNT = 20
_VALIDATION_BATCH_COUNT = 6


class SampledBatchTrainer(NetworkTrainer):
    """Trains `network` on `sampler`, and reports its loss on `held_out_sampler`, if any.

    `name` is the stem of the exported files.
    """

    #: The fraction of the budget after which batch normalization uses its running statistics, as
    #: in inference, because the statistics of a small batch are noisy.
    freeze_batch_norm_fraction = 1.0
    #: The ONNX names of the network's outputs after the first.
    extra_output_names: tuple[str, ...] = ()

    def __init__(
        self,
        name: str,
        network: torch.nn.Module,
        sampler: BatchSampler,
        held_out_sampler: BatchSampler | None,
        seed: int,
        device: str,
    ) -> None:
        super().__init__(network, seed, device)
        self.name = name
        self._sampler = sampler
        self._held_out_sampler = held_out_sampler
        self._gpu_loader: DataEchoingLoader | None = None

    @abstractmethod
    def compute_loss(self, output: Any, labels: list[torch.Tensor]) -> torch.Tensor:
        """Return the loss of `output`. `labels` are the batch's arrays after the input."""

    def on_training_start(self) -> None:
        """Start the loader's worker processes, if the device is a GPU."""
        if self.device == "cuda":
            memory_bytes = torch.cuda.get_device_properties().total_memory
            self._gpu_loader = DataEchoingLoader(
                self._sampler, self.seed, self.progress.steps, self.device, memory_bytes
            )

    def on_training_end(self) -> None:
        """Release the loader's worker processes and GPU memory."""
        self._gpu_loader = None

    def train_step(self, rng: np.random.Generator, fraction_spent: float) -> float:
        """Update the weights from one batch, and return its loss."""
        self.network.train(fraction_spent < self.freeze_batch_norm_fraction)
        if self._gpu_loader:
            batch = self._gpu_loader.get_next_batch(rng)
        else:
            batch = self._draw_tensors(self._sampler, rng)
        loss = self._compute_batch_loss(batch)
        self.apply_gradients(loss, self.optimizers)
        if self._gpu_loader:
            # `loss.item()` would busy-wait, and take a core from the loader's workers.
            step_end_event = torch.cuda.Event(blocking=True)
            step_end_event.record()
            step_end_event.synchronize()
        return loss.item()

    def on_step_end(self, previous_fraction_spent: float, fraction_spent: float) -> str | None:
        """Report the loss on fixed held-out batches, after step 1 and at regular intervals."""
        is_report_due = has_crossed_interval(previous_fraction_spent, fraction_spent, _REPORT_COUNT)
        if self.progress.steps > 1 and not is_report_due:
            return None
        if self._held_out_sampler is None:
            return ""
        losses = []
        for seed in range(_VALIDATION_BATCH_COUNT):
            batch = self._draw_tensors(self._held_out_sampler, np.random.default_rng(seed))
            losses.append(self._compute_batch_loss(batch).item())
        return f"  held-out loss {np.mean(losses):.3f}"

    def export_network(self, output_directory: Path) -> None:
        """Write 8-bit ONNX for inference, and safetensors for fine-tuning."""
        network = self.network.cpu().eval()
        save_weights(network, output_directory / f"{self.name}.safetensors")
        export_quantized_onnx(
            network,
            lambda rng: self._sampler.draw_batch(rng)[0],
            output_directory / f"{self.name}.onnx",
            *self.extra_output_names,
        )

    def _draw_tensors(self, sampler: BatchSampler, rng: np.random.Generator) -> list[torch.Tensor]:
        return [torch.from_numpy(array).to(self.device) for array in sampler.draw_batch(rng)]

    def _compute_batch_loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, *labels = batch
        with self.use_autocast():
            output = self.network(to_channels_last(images))
        return self.compute_loss(output, labels)
