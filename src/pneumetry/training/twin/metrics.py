"""Label-free metrics of a twin, which select the checkpoint and detect failed training."""

from dataclasses import dataclass

import numpy as np

from pneumetry.synthesis.pneumonia import synthesize_pneumonia
from pneumetry.training.twin.cyclegan_trainer import CycleGanTrainer

_CROP_COUNT = 96
_WHOLE_SLICE_COUNT = 6
_SAMPLE_GRID_COLUMNS = 6
#: Density distributions are compared at these quantiles.
_DENSITY_QUANTILES = np.linspace(0.3, 0.98, 30)
#: Metrics cover the pixels with more than this fraction of lung.
_MIN_LUNG_FRACTION = 0.9
_EPSILON = 1e-6
#: A mean absolute change of this much in healthy lung cancels a perfect score.
_HARM_SCALE_HU = 100
#: With `healing` no further from 0 than this, the generator is close to the identity.
_COLLAPSE_THRESHOLD = 0.1
#: Low `healing` is not a failure until this fraction of the budget is spent.
_GRACE_FRACTION = 0.3
#: A larger fall of `healing` from its peak suggests that the generators hide information.
_MAX_HEALING_DROP = 0.2


@dataclass(frozen=True)
class LabelFreeMetrics:
    """The quality of the "heal" generator. The field names are columns of `curves.csv`."""

    #: The fraction of the density gap between diseased and healthy lung that it closes.
    healing: float
    #: The fraction of the density of synthetic lesions that it removes.
    restoring: float
    #: The mean absolute change that it makes to healthy lung.
    harm_hu: float

    @property
    def score(self) -> float:
        """The criterion for selecting a checkpoint. It is at most 1, and higher is better."""
        return (self.healing + self.restoring) / 2 - self.harm_hu / _HARM_SCALE_HU


def detect_training_failure(history: list[dict[str, float]], fraction_spent: float) -> str | None:
    """Return a warning if the last row of `history` shows that training is failing."""
    healing = history[-1]["healing"]
    peak_healing = max(row["healing"] for row in history)
    if _COLLAPSE_THRESHOLD < healing < peak_healing - _MAX_HEALING_DROP:
        return "lesions are being left in or hidden: the generators may be cheating the cycle"
    if fraction_spent < _GRACE_FRACTION:
        return None
    if healing < -_COLLAPSE_THRESHOLD:
        return "the twin looks less like healthy lung than the scan does"
    if healing <= _COLLAPSE_THRESHOLD:
        return "the twin is nearly equal to the scan: the generator has collapsed to the identity"
    return None


class LabelFreeEvaluator:
    """Evaluates the averaged generators of `trainer` on a fixed set of training images."""

    def __init__(self, trainer: CycleGanTrainer) -> None:
        self._trainer = trainer
        spec = trainer.spec
        rng = np.random.default_rng(0)
        count = _CROP_COUNT if spec.voxel_mm else _WHOLE_SLICE_COUNT
        self._diseased, self._diseased_lungs, _ = trainer.diseased_domain.sample_images(count, rng)
        crops = [trainer.healthy_domain.sample_crop(rng) for _ in range(count)]
        crop_lesions = [trainer.healthy_domain.sample_lesions(crop, rng) for crop in crops]
        synthetic_hu = []
        increases_hu = []
        for crop, lesions in zip(crops, crop_lesions, strict=True):
            diseased_hu = synthesize_pneumonia(crop.hu, crop.lung, lesions, crop.pixel_mm, rng)
            synthetic_hu.append(diseased_hu)
            increases_hu.append(lesions.compute_hu_increase(crop.hu))
        healthy_hu = np.stack([crop.hu for crop in crops])
        self._healthy_lungs = np.stack([crop.lung for crop in crops])
        self._healthy = spec.normalize_hu(healthy_hu, self._healthy_lungs)
        self._synthetic = spec.normalize_hu(np.stack(synthetic_hu), self._healthy_lungs)
        self._density_increases = np.stack(increases_hu) / np.float32(spec.hu_per_unit)

    def compute_metrics(self) -> LabelFreeMetrics:
        """Return the metrics of the current averaged "heal" generator."""
        is_healthy_lung = self._healthy_lungs > _MIN_LUNG_FRACTION
        is_diseased_lung = self._diseased_lungs > _MIN_LUNG_FRACTION
        healthy_quantiles = np.quantile(self._healthy[is_healthy_lung], _DENSITY_QUANTILES)

        def compute_density_gap(images: np.ndarray) -> float:
            quantiles = np.quantile(images[is_diseased_lung], _DENSITY_QUANTILES)
            return float(np.abs(quantiles - healthy_quantiles).mean())

        def compute_error(images: np.ndarray) -> float:
            return float(np.abs(images - self._healthy)[is_healthy_lung].mean())

        heal = self._trainer.predict_healthy_images
        remaining_gap = compute_density_gap(heal(self._diseased, self._diseased_lungs))
        remaining_error = compute_error(heal(self._synthetic, self._healthy_lungs))
        healthy_error = compute_error(heal(self._healthy, self._healthy_lungs))
        return LabelFreeMetrics(
            healing=1 - remaining_gap / max(compute_density_gap(self._diseased), _EPSILON),
            restoring=1 - remaining_error / max(compute_error(self._synthetic), _EPSILON),
            harm_hu=healthy_error * self._trainer.spec.hu_per_unit,
        )

    def render_sample_grid(self) -> np.ndarray:
        """Return an 8-bit image with four rows: diseased, made healthy, healthy, made diseased."""
        trainer = self._trainer
        shown = slice(_SAMPLE_GRID_COLUMNS)
        diseased = self._diseased[shown]
        healthy = self._healthy[shown]
        fake_healthy = trainer.predict_healthy_images(diseased, self._diseased_lungs[shown])
        fake_diseased = trainer.translate_to_diseased(
            trainer.to_tensor(healthy),
            trainer.to_tensor(self._healthy_lungs[shown]),
            trainer.to_tensor(self._density_increases[shown]),
            trainer.network.averaged,
        )
        rows = (diseased, fake_healthy, healthy, fake_diseased.cpu().numpy())
        middle_index = trainer.spec.slices // 2
        # Each slice is flipped to put the head at the top, and scaled from [-1, 1] to [0, 255].
        grid = np.vstack([np.hstack([*row[:, middle_index, ::-1]]) for row in rows])
        return (127.5 * (grid + 1)).clip(0, 255).astype(np.uint8)
