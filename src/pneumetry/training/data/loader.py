"""Loading batches onto a GPU from worker processes."""

import itertools
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from pneumetry.imaging.threads import get_core_count, set_max_thread_count

#: The mean number of steps in which each batch is used.
_ECHO_FACTOR = 4
#: The fraction of the GPU's memory that holds earlier batches, for each network.
_BUFFER_MEMORY_FRACTION = 0.03
_MAX_WORKER_COUNT = 8
#: Workers run at a lower priority than the threads that train.
_WORKER_NICENESS = 5


class BatchSampler(Protocol):
    """A source of random training batches."""

    #: The number of new batches in each step on a GPU.
    batches_per_gpu_step: int

    def draw_batch(self, rng: np.random.Generator) -> Sequence[np.ndarray]:
        """Return the inputs and then the labels, with samples along axis 0.

        The batch depends only on `rng`.
        """


@dataclass
class _StepDataset(Dataset[list[torch.Tensor]]):
    """The new samples of each training step, in float16."""

    sampler: BatchSampler
    seed: int

    def __getitem__(self, step: int) -> list[torch.Tensor]:
        rng = np.random.default_rng([self.seed, step])
        batches = [self.sampler.draw_batch(rng) for _ in range(self.sampler.batches_per_gpu_step)]
        fields = zip(*batches, strict=True)
        return [torch.from_numpy(np.concatenate(arrays)).half() for arrays in fields]


def _initialize_worker(_worker_index: int) -> None:
    set_max_thread_count(1)
    os.nice(_WORKER_NICENESS)


class DataEchoingLoader:
    """Loads large batches for a GPU, which consumes samples faster than all cores can draw them.

    Worker processes draw the new samples, and each step reuses some earlier ones: the data echoing
    of Choi et al. (2019). Construct it before other threads start, because it forks.
    """

    def __init__(
        self, sampler: BatchSampler, seed: int, first_step: int, device: str, memory_bytes: int
    ) -> None:
        cv2.setNumThreads(1)  # A forked process cannot use its parent's thread pool.
        # Workers must be forked, to inherit the anonymous file of the `DiskArrayCache`.
        can_fork = "fork" in multiprocessing.get_all_start_methods()
        loader = DataLoader(
            _StepDataset(sampler, seed),
            batch_size=None,
            sampler=itertools.count(first_step),
            num_workers=min(get_core_count(), _MAX_WORKER_COUNT) if can_fork else 0,
            multiprocessing_context="fork" if can_fork else None,
            worker_init_fn=_initialize_worker,
            pin_memory=device == "cuda",
        )
        self._new_batches: Iterator[list[torch.Tensor]] = iter(loader)
        self._buffer: list[list[torch.Tensor]] = []
        self._buffer_bytes = _BUFFER_MEMORY_FRACTION * memory_bytes
        self._device = device

    def get_next_batch(self, rng: np.random.Generator) -> list[torch.Tensor]:
        """Return the next step's samples, followed by random recent batches of the same shape."""
        new_batch = [
            tensor.to(self._device, non_blocking=True) for tensor in next(self._new_batches)
        ]
        self._buffer.append(new_batch)
        capacity = int(self._buffer_bytes / sum(tensor.nbytes for tensor in new_batch))
        del self._buffer[: -max(capacity, 1)]
        candidates = [batch for batch in self._buffer if batch[0].shape == new_batch[0].shape]
        echoes = [candidates[i] for i in rng.integers(len(candidates), size=_ECHO_FACTOR - 1)]
        return [torch.cat(tensors).float() for tensors in zip(new_batch, *echoes, strict=True)]
