"""Time one training step of the paper's CycleGAN, beside a plain fp32 loop of the same networks."""

import statistics
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import l1_loss

from pneumetry.synthesis.phantom import make_phantom
from pneumetry.training.data.cache import DiskArrayCache
from pneumetry.training.networks.cyclegan import PatchDiscriminator, ResNetGenerator
from pneumetry.training.twin.cyclegan_trainer import CycleGanTrainer, compute_least_squares_loss
from pneumetry.training.twin.domains import DomainSampler, DomainVolume
from pneumetry.training.twin.presets import CYCLE_LOSS_WEIGHT, IDENTITY_LOSS_WEIGHT, TWIN_PRESETS

PRESET = TWIN_PRESETS["paper"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DOMAINS = (0, 1)


def build_baseline_step():
    generators, discriminators = (
        torch.nn.ModuleList(network_type(PRESET.spec) for _ in DOMAINS).to(DEVICE)
        for network_type in (ResNetGenerator, PatchDiscriminator)
    )
    generator_optimizer = torch.optim.Adam(generators.parameters())
    discriminator_optimizer = torch.optim.Adam(discriminators.parameters())

    def run_step():
        real = torch.rand(2, 1, 1, 256, 256, device=DEVICE)
        generated = [generators[domain](real[1 - domain]) for domain in DOMAINS]
        discriminators.requires_grad_(False)
        generator_optimizer.zero_grad()
        sum(
            compute_least_squares_loss(discriminators[domain](generated[domain]), 1)
            + CYCLE_LOSS_WEIGHT * l1_loss(generators[domain](generated[1 - domain]), real[domain])
            + IDENTITY_LOSS_WEIGHT * l1_loss(generators[domain](real[domain]), real[domain])
            for domain in DOMAINS
        ).backward()
        generator_optimizer.step()
        discriminators.requires_grad_(True)
        discriminator_optimizer.zero_grad()
        loss = sum(
            compute_least_squares_loss(discriminators[domain](real[domain]), 1)
            + compute_least_squares_loss(discriminators[domain](generated[domain].detach()), 0)
            for domain in DOMAINS
        )
        loss.backward()
        discriminator_optimizer.step()
        return loss.item()

    return run_step


def build_trainer_step(cache_directory):
    phantom, rng = make_phantom(), np.random.default_rng(0)
    volume = DomainVolume.from_scan(phantom.scan, phantom.lungs, PRESET.spec)
    volumes = [DiskArrayCache(cache_directory).store_value(volume)]
    samplers = (DomainSampler(volumes, PRESET, is_diseased=value) for value in (True, False))
    trainer = CycleGanTrainer(*samplers, 0, DEVICE)
    return lambda: trainer.train_step(rng, 0.5)


def time_step(run_step):
    """Return the median duration of three steps, after one to warm up."""
    return statistics.median(timeit.repeat(run_step, number=1, repeat=4)[1:])


def main():
    baseline_s = time_step(build_baseline_step())
    with tempfile.TemporaryDirectory() as directory:
        trainer_s = time_step(build_trainer_step(Path(directory)))
    speedup = baseline_s / trainer_s
    print(f"  on {DEVICE}: plain {baseline_s:.2f} s, pneumetry {trainer_s:.2f} s, {speedup:.1f}x")


if __name__ == "__main__":
    main()
