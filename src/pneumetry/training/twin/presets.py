"""The hyperparameters of the twin: the published CycleGAN, and the compact, guided one."""

from dataclasses import dataclass, replace

from pneumetry.segmentation.twin_generator import GeneratorSpec

# From Connell et al. (2022), equation 5.
CYCLE_LOSS_WEIGHT = 10
IDENTITY_LOSS_WEIGHT = 5


@dataclass(frozen=True)
class TwinPreset:
    """A twin's hyperparameters. The defaults give the plain CycleGAN.

    The field names are keys in `model.json`.
    """

    spec: GeneratorSpec
    batch_size: int = 1
    #: Adam's learning rate. Guided generators and their discriminators use Muon instead.
    rate: float = 5e-4
    #: The default budget.
    steps: int = 40_000
    #: The learning rate falls to zero over this final fraction of the budget.
    decay_fraction: float = 0
    #: Whether to augment scanner, slice thickness, dose, contrast, motion and inspiration.
    augment: bool = False
    #: The maximum noise that is added to an image before it is translated back, so that a
    #: generator cannot hide information in it.
    cycle_noise_hu: float = 0
    #: The exported generators are a moving average over about this fraction of the budget.
    averaged_fraction: float = 0
    #: Whether guided generators also train on pairs of images with and without synthetic lesions.
    painted: bool = False
    #: The initial fraction of the budget in which they train only on those pairs.
    warm_fraction: float = 0
    #: The final fraction of the budget in which healthy images exclude dense lung and expiration,
    #: from which a partly removed lesion is indistinguishable. If it is longer, the generator
    #: also alters healthy lung.
    clearest_fraction: float = 0

    def with_block_count(self, block_count: int) -> "TwinPreset":
        """Return this preset with `block_count` residual blocks in each generator."""
        return replace(self, spec=replace(self.spec, blocks=block_count))


TWIN_PRESETS = {
    "paper": TwinPreset(GeneratorSpec(filters=64, blocks=9, voxel_mm=None, size_px=256)),
    "compact": TwinPreset(
        GeneratorSpec(
            filters=16, blocks=6, voxel_mm=1.6, size_px=72, slices=3, guided=True, level_hu=-870
        ),
        batch_size=4,
        steps=26_000,
        decay_fraction=0.15,
        augment=True,
        cycle_noise_hu=20,
        averaged_fraction=0.03,
        painted=True,
        warm_fraction=0.25,
        clearest_fraction=0.06,
    ),
}
