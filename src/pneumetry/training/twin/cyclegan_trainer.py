"""The CycleGAN's two generators and two discriminators, and one step of their training.

The generator "heal" translates diseased images to healthy ones, and "sicken" does the reverse.
"""

import copy

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pneumetry.training.loop import NetworkTrainer
from pneumetry.training.losses import SegmentationLoss
from pneumetry.training.networks.cyclegan import PatchDiscriminator, build_generator
from pneumetry.training.optimizers import build_optimizers
from pneumetry.training.twin.domains import DomainSampler
from pneumetry.training.twin.presets import CYCLE_LOSS_WEIGHT, IDENTITY_LOSS_WEIGHT, TwinPreset

_REPLAY_BUFFER_SIZE = 50
_REPLAY_PROBABILITY = 0.5
_ADAM_BETAS = (0.5, 0.999)
_GENERATOR_LEARNING_RATE_FACTOR = 0.5
_DISCRIMINATOR_LEARNING_RATE_FACTOR = 0.4
#: The schedule divides by `decay_fraction`, so this value stands for a constant learning rate.
_NO_DECAY_FRACTION = 1e-9
_RESTORATION_LOSS_WEIGHT = 20
_LESION_LOSS_FUNCTION = SegmentationLoss(dice_weight=1)
#: The density that "heal" removed is smoothed over this width before it guides "sicken".
_GUIDE_KERNEL_PX = 5
#: The moving average of the generators spans at most this fraction of the steps so far.
_MAX_AVERAGED_FRACTION = 0.25

#: The real and the generated images of each domain, by the name of its discriminator.
_ImagesByDomain = dict[str, tuple[Tensor, Tensor]]


def compute_least_squares_loss(output: Tensor, target: float) -> Tensor:
    """Return the adversarial loss of Mao et al. (2017).

    A discriminator's `target` is 1 for real images and 0 for generated ones. A generator's is 1.
    """
    return (output.float() - target).square().mean()


class ImageReplayBuffer(nn.Module):
    """Generated images from earlier steps, which make up half of a discriminator's inputs."""

    # These names are keys of a checkpoint.
    stored_images: Tensor
    filled: Tensor

    def __init__(self, image_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("stored_images", torch.zeros(_REPLAY_BUFFER_SIZE, *image_shape))
        self.register_buffer("filled", torch.zeros((), dtype=torch.int64))

    def swap_images(self, generated_images: Tensor, rng: np.random.Generator) -> Tensor:
        """Return `generated_images`, each swapped at random with a stored one once full."""
        returned_images = generated_images.detach().clone()
        for batch_index, image in enumerate(generated_images.detach()):
            if self.filled < _REPLAY_BUFFER_SIZE:
                self.stored_images[self.filled] = image
                self.filled += 1
            elif rng.random() < _REPLAY_PROBABILITY:
                buffer_index = rng.integers(_REPLAY_BUFFER_SIZE)
                returned_images[batch_index] = self.stored_images[buffer_index]
                self.stored_images[buffer_index] = image
        return returned_images


class CycleGanNetworks(nn.Module):
    """Every module that a checkpoint stores. The attribute names are its keys."""

    def __init__(self, preset: TwinPreset) -> None:
        super().__init__()
        spec = preset.spec
        #: The generators that the optimizers update.
        self.learning = nn.ModuleDict(
            {
                "heal": build_generator(spec, adds_lesions=False),
                "sicken": build_generator(spec, adds_lesions=True),
            }
        )
        #: Their moving average.
        self.averaged = copy.deepcopy(self.learning).requires_grad_(False)
        #: The snapshot of `averaged` that the label-free score has selected for export.
        self.best = copy.deepcopy(self.averaged)
        self.discriminators = nn.ModuleDict(
            {domain: PatchDiscriminator(spec) for domain in ("healthy", "sick")}
        )
        image_shape = (spec.slices, spec.size_px, spec.size_px)
        self.pools = nn.ModuleDict(
            {domain: ImageReplayBuffer(image_shape) for domain in self.discriminators}
        )


class CycleGanTrainer(NetworkTrainer):
    """Trains a CycleGAN between two domains, with the preset of `diseased_domain`."""

    network: CycleGanNetworks

    def __init__(
        self, diseased_domain: DomainSampler, healthy_domain: DomainSampler, seed: int, device: str
    ) -> None:
        self.diseased_domain = diseased_domain
        self.healthy_domain = healthy_domain
        self.preset = diseased_domain.preset
        self.spec = diseased_domain.spec
        torch.manual_seed(seed)
        super().__init__(CycleGanNetworks(self.preset), seed, device)
        if self.spec.guided:
            self._generator_optimizers = [
                optimizer
                for generator in self.network.learning.values()
                for optimizer in build_optimizers(generator, _GENERATOR_LEARNING_RATE_FACTOR)
            ]
            self._discriminator_optimizers = build_optimizers(
                self.network.discriminators, _DISCRIMINATOR_LEARNING_RATE_FACTOR
            )
        else:
            self._generator_optimizers = [self._build_adam(self.network.learning)]
            self._discriminator_optimizers = [self._build_adam(self.network.discriminators)]
        self.optimizers = self._generator_optimizers + self._discriminator_optimizers
        self.decay_fraction = self.preset.decay_fraction or _NO_DECAY_FRACTION
        #: The loss terms of the latest step. Their names are columns of `curves.csv`.
        self.latest_losses: dict[str, float] = {}

    def _build_adam(self, module: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.Adam(module.parameters(), self.preset.rate, _ADAM_BETAS, fused=True)

    def translate_to_healthy(
        self, images: Tensor, lungs: Tensor, generators: nn.ModuleDict | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the healthy images, and lesion logits, which are empty unless `spec.guided`."""
        output = self._run_generator((generators or self.network.learning)["heal"], images, lungs)
        return output[:, : self.spec.slices], output[:, self.spec.slices :]

    def translate_to_diseased(
        self,
        images: Tensor,
        lungs: Tensor,
        density_increase: Tensor,
        generators: nn.ModuleDict | None = None,
    ) -> Tensor:
        """Return the diseased images. Only a guided generator uses `density_increase`."""
        generator = (generators or self.network.learning)["sicken"]
        return self._run_generator(generator, images, lungs, density_increase)

    def predict_healthy_images(self, images: np.ndarray, lungs: np.ndarray) -> np.ndarray:
        """Return the healthy images that the averaged generator produces."""
        healed, _ = self.translate_to_healthy(
            self.to_tensor(images), self.to_tensor(lungs), self.network.averaged
        )
        return healed.cpu().numpy()

    def train_step(self, rng: np.random.Generator, fraction_spent: float) -> float:
        """Update the generators and then the discriminators, and return the generators' loss."""
        preset = self.preset
        losses: dict[str, Tensor] = {}
        images_by_domain: _ImagesByDomain = {}
        if preset.painted:
            losses["painted"] = self._compute_paired_loss(2 * preset.batch_size, rng)
        if fraction_spent >= preset.warm_fraction:
            self.network.discriminators.requires_grad_(False)
            low_density_only = fraction_spent > 1 - preset.clearest_fraction
            unpaired_losses, images_by_domain = self._compute_unpaired_losses(rng, low_density_only)
            losses |= unpaired_losses
        generator_loss = torch.stack(list(losses.values())).sum()
        self.apply_gradients(generator_loss, self._generator_optimizers)
        if images_by_domain:
            self.network.discriminators.requires_grad_(True)
            losses["discriminators"] = self._compute_discriminator_loss(images_by_domain, rng)
            self.apply_gradients(losses["discriminators"], self._discriminator_optimizers)
        self._update_moving_average(fraction_spent)
        self.latest_losses = {name: loss.item() for name, loss in losses.items()}
        return generator_loss.item()

    def _run_generator(
        self, generator: nn.Module, images: Tensor, lungs: Tensor, *guides: Tensor
    ) -> Tensor:
        if self.spec.guided:
            middle_lung = lungs[:, self.spec.slices // 2, None]
            images = torch.cat([images, middle_lung, *guides], 1)
        return self._run_module(generator, images)

    def _run_module(self, module: nn.Module, images: Tensor) -> Tensor:
        with self.use_autocast():
            return module(images.contiguous(memory_format=torch.channels_last))

    def _compute_paired_loss(self, pair_count: int, rng: np.random.Generator) -> Tensor:
        """Return the loss of "heal" at removing and segmenting synthetic lesions."""
        pairs = self.healthy_domain.sample_synthetic_pairs(pair_count, rng)
        diseased, lungs, originals, lesion_masks = map(self.to_tensor, pairs)
        healed, lesion_logits = self.translate_to_healthy(diseased, lungs)
        restoration_loss = _RESTORATION_LOSS_WEIGHT * functional.l1_loss(healed, originals)
        planes = (stack.flatten(1, 2)[:, None] for stack in (lesion_logits, lesion_masks, lungs))
        return restoration_loss + _LESION_LOSS_FUNCTION(*planes)

    def _compute_unpaired_losses(
        self, rng: np.random.Generator, low_density_only: bool
    ) -> tuple[dict[str, Tensor], _ImagesByDomain]:
        """Return the adversarial, cycle and identity losses, and the discriminators' inputs."""
        batch_size = self.preset.batch_size
        diseased_batch = self.diseased_domain.sample_images(batch_size, rng)
        healthy_batch = self.healthy_domain.sample_images(
            batch_size, rng, low_density_only=low_density_only
        )
        diseased, diseased_lungs, _ = map(self.to_tensor, diseased_batch)
        healthy, healthy_lungs, density_increase = map(self.to_tensor, healthy_batch)

        fake_healthy, _ = self.translate_to_healthy(diseased, diseased_lungs)
        fake_diseased = self.translate_to_diseased(healthy, healthy_lungs, density_increase)
        removed_density = density_increase  # An unguided generator ignores it.
        if self.spec.guided:
            removed_density = functional.avg_pool2d(
                diseased - fake_healthy, _GUIDE_KERNEL_PX, stride=1, padding=_GUIDE_KERNEL_PX // 2
            )
        noisy_healthy = self._add_cycle_noise(fake_healthy, diseased_lungs, rng)
        cycled_diseased = self.translate_to_diseased(noisy_healthy, diseased_lungs, removed_density)
        noisy_diseased = self._add_cycle_noise(fake_diseased, healthy_lungs, rng)
        cycled_healthy, _ = self.translate_to_healthy(noisy_diseased, healthy_lungs)

        identity_healthy, _ = self.translate_to_healthy(healthy, healthy_lungs)
        identity_loss = functional.l1_loss(identity_healthy, healthy)
        if not self.spec.guided:  # With no density increase, a guided generator is the identity.
            identity_diseased = self.translate_to_diseased(
                diseased, diseased_lungs, density_increase
            )
            identity_loss = identity_loss + functional.l1_loss(identity_diseased, diseased)
        healthy_scores = self._run_module(self.network.discriminators["healthy"], fake_healthy)
        diseased_scores = self._run_module(self.network.discriminators["sick"], fake_diseased)
        adversarial_loss = compute_least_squares_loss(healthy_scores, 1)
        adversarial_loss = adversarial_loss + compute_least_squares_loss(diseased_scores, 1)
        cycle_loss = functional.l1_loss(cycled_diseased, diseased)
        cycle_loss = cycle_loss + functional.l1_loss(cycled_healthy, healthy)
        losses = {
            "adversarial": adversarial_loss,
            "cycle": CYCLE_LOSS_WEIGHT * cycle_loss,
            "identity": IDENTITY_LOSS_WEIGHT * identity_loss,
        }
        return losses, {"healthy": (healthy, fake_healthy), "sick": (diseased, fake_diseased)}

    def _add_cycle_noise(self, images: Tensor, lungs: Tensor, rng: np.random.Generator) -> Tensor:
        if not self.preset.cycle_noise_hu:
            return images
        sigma = rng.uniform(0, self.preset.cycle_noise_hu) / self.spec.hu_per_unit
        return images + sigma * lungs * self.to_tensor(rng.standard_normal(images.shape, "f"))

    def _compute_discriminator_loss(
        self, images_by_domain: _ImagesByDomain, rng: np.random.Generator
    ) -> Tensor:
        losses = []
        for domain, (real_images, fake_images) in images_by_domain.items():
            replay_buffer = self.network.pools[domain]
            assert isinstance(replay_buffer, ImageReplayBuffer)
            images = torch.cat([real_images, replay_buffer.swap_images(fake_images, rng)])
            scores = self._run_module(self.network.discriminators[domain], images)
            real_scores, fake_scores = scores.chunk(2)
            losses.append(compute_least_squares_loss(real_scores, 1) / 2)
            losses.append(compute_least_squares_loss(fake_scores, 0) / 2)
        return torch.stack(losses).sum()

    @torch.no_grad()
    def _update_moving_average(self, fraction_spent: float) -> None:
        step_count = self.progress.steps + 1
        # `step_count / fraction_spent` estimates the total steps, also of a budget in minutes.
        window_steps = self.preset.averaged_fraction * step_count / max(fraction_spent, 1e-6)
        window_steps = max(min(window_steps, _MAX_AVERAGED_FRACTION * step_count), 1)
        torch._foreach_lerp_(
            list(self.network.averaged.parameters()),
            list(self.network.learning.parameters()),
            1 / window_steps,
        )
