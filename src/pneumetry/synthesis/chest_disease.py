"""The random choice of diseases for a synthetic chest, and their composition into its HU."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pneumetry.imaging.grid import compute_bounding_box
from pneumetry.synthesis import parenchyma, pleura
from pneumetry.synthesis.hemithorax import Hemithorax
from pneumetry.synthesis.sampling import sample_log_uniform


class DiseaseKind(Enum):
    """The primary disease of one side of a synthetic chest."""

    EFFUSION = auto()
    PNEUMOTHORAX = auto()
    PNEUMONECTOMY = auto()
    WHOLE_LUNG_CONSOLIDATION = auto()
    LOBAR_CONSOLIDATION = auto()
    ATELECTASIS = auto()
    MASS = auto()
    DEPENDENT_CONSOLIDATION = auto()
    PATCHY_CONSOLIDATION = auto()
    GROUND_GLASS = auto()
    EMPHYSEMA = auto()


class _DiseasePrior(NamedTuple):
    probability: float
    #: The probability that the other side has the same disease.
    bilateral_probability: float
    #: The range of `SyntheticDisease.expansion`.
    expansion_range: tuple[float, float]


_PRIORS = {
    DiseaseKind.EFFUSION: _DiseasePrior(0.27, 0.4, (0, 0.3)),
    DiseaseKind.PNEUMOTHORAX: _DiseasePrior(0.14, 0.04, (0, 0.6)),
    DiseaseKind.PNEUMONECTOMY: _DiseasePrior(0.05, 0, (-1, 0)),
    DiseaseKind.WHOLE_LUNG_CONSOLIDATION: _DiseasePrior(0.07, 0, (-0.9, 0)),
    DiseaseKind.LOBAR_CONSOLIDATION: _DiseasePrior(0.11, 0.15, (-0.6, 0)),
    DiseaseKind.ATELECTASIS: _DiseasePrior(0.07, 0.05, (-0.8, 0)),
    DiseaseKind.MASS: _DiseasePrior(0.07, 0.1, (-0.2, 0)),
    DiseaseKind.DEPENDENT_CONSOLIDATION: _DiseasePrior(0.11, 0.8, (-0.3, 0)),
    DiseaseKind.PATCHY_CONSOLIDATION: _DiseasePrior(0.04, 0.9, (-0.2, 0)),
    DiseaseKind.GROUND_GLASS: _DiseasePrior(0.035, 0.6, (0, 0)),
    DiseaseKind.EMPHYSEMA: _DiseasePrior(0.035, 0.9, (0, 0.3)),
}
#: These leave a side without aerated lung, so they are never a chest's second disease.
_OPAQUE_SIDE_KINDS = (DiseaseKind.PNEUMONECTOMY, DiseaseKind.WHOLE_LUNG_CONSOLIDATION)
#: One of these may accompany an effusion or a pneumothorax on the same side.
_KINDS_WITH_PLEURAL_DISEASE = (
    DiseaseKind.DEPENDENT_CONSOLIDATION,
    DiseaseKind.PATCHY_CONSOLIDATION,
    DiseaseKind.LOBAR_CONSOLIDATION,
    DiseaseKind.MASS,
    DiseaseKind.ATELECTASIS,
)
#: The functions that generate a non-aerated region. A diffuse one takes its fraction of the lung.
_DIFFUSE_REGION_GENERATORS = {
    DiseaseKind.DEPENDENT_CONSOLIDATION: parenchyma.generate_dependent_region,
    DiseaseKind.PATCHY_CONSOLIDATION: parenchyma.generate_patchy_region,
}
_ANATOMIC_REGION_GENERATORS = {
    DiseaseKind.WHOLE_LUNG_CONSOLIDATION: parenchyma.generate_whole_lung_region,
    DiseaseKind.LOBAR_CONSOLIDATION: parenchyma.generate_lobe_region,
    DiseaseKind.MASS: parenchyma.generate_mass_region,
    DiseaseKind.ATELECTASIS: parenchyma.generate_atelectasis_region,
}

_PRONE_PROBABILITY = 0.07
_EXPANSION_PROBABILITY = 0.6
#: The probability of a different disease on the other side, unless the first is bilateral.
_SECOND_DISEASE_PROBABILITY = 0.55
#: A side is modified only if it has more lung, and less real effusion, than this.
_MIN_LUNG_ML = 100
_MAX_EFFUSION_ML = 25
#: The margin around a lung, by axis. Effusion may extend below it into the costophrenic recess.
_BOX_MARGIN_VOXELS = (12, 2, 2)
_MIN_BONE_HU = 170


@dataclass(frozen=True)
class SyntheticDisease:
    """The disease of one side of a chest. If `kind` is `None`, the side is unchanged."""

    kind: DiseaseKind | None = None
    #: From -1, the greatest loss of volume, to 1, the greatest expansion.
    expansion: float = 0


def sample_random_diseases(rng: Generator) -> tuple[SyntheticDisease, SyntheticDisease]:
    """Return a disease for each side. At least one has a `kind`."""
    kinds = list(_PRIORS)
    probabilities = [prior.probability for prior in _PRIORS.values()]
    kind, other_kind = (kinds[index] for index in rng.choice(len(kinds), 2, p=probabilities))
    contralateral = SyntheticDisease()
    if rng.random() < _PRIORS[kind].bilateral_probability:
        contralateral = _sample_disease(kind, rng)
    elif rng.random() < _SECOND_DISEASE_PROBABILITY and other_kind not in _OPAQUE_SIDE_KINDS:
        contralateral = _sample_disease(other_kind, rng)
    is_on_first_side = rng.random() < 0.5
    primary = _sample_disease(kind, rng)
    return (primary, contralateral) if is_on_first_side else (contralateral, primary)


def _sample_disease(kind: DiseaseKind, rng: Generator) -> SyntheticDisease:
    expansion = rng.uniform(*_PRIORS[kind].expansion_range)
    return SyntheticDisease(kind, expansion if rng.random() < _EXPANSION_PROBABILITY else 0)


@dataclass
class CoarseChestVolume:
    """Axial float arrays with cubic voxels. The three labels are fractions of each voxel."""

    hu: np.ndarray
    #: `hu` with the lungs replaced by the surrounding tissue.
    wall_hu: np.ndarray
    lung: np.ndarray
    effusion: np.ndarray
    pneumothorax: np.ndarray
    #: True on the side of the first columns.
    first_side_mask: np.ndarray
    voxel_mm: float

    def synthesize_diseases(
        self, diseases: tuple[SyntheticDisease, SyntheticDisease], rng: Generator
    ) -> None:
        """Add each side's disease in place, unless the side has little lung or a real effusion."""
        gravity_sign = -1 if rng.random() < _PRONE_PROBABILITY else 1
        side_masks = (self.first_side_mask, ~self.first_side_mask)
        for disease, side_mask, medial_sign in zip(diseases, side_masks, (1, -1), strict=True):
            if disease.kind is None:
                continue
            lung_ml, effusion_ml = (
                float(fractions[side_mask].sum()) * self.voxel_mm**3 / 1000
                for fractions in (self.lung, self.effusion)
            )
            if lung_ml > _MIN_LUNG_ML and effusion_ml < _MAX_EFFUSION_ML:
                self._synthesize_side(disease.kind, side_mask, medial_sign, gravity_sign, rng)

    def _synthesize_side(
        self,
        kind: DiseaseKind,
        side_mask: np.ndarray,
        medial_sign: int,
        gravity_sign: int,
        rng: Generator,
    ) -> None:
        """Decompose one side into lung and chest wall, add the disease, and recompose it."""
        box = compute_bounding_box((self.lung > 0.1) & side_mask, _BOX_MARGIN_VOXELS)
        hu, wall_hu, side_mask = self.hu[box], self.wall_hu[box], side_mask[box]
        original_lung = self.lung[box] * side_mask
        side = Hemithorax.from_healthy_lung(
            hu, original_lung, self.voxel_mm, medial_sign, gravity_sign
        )
        residual_hu = hu - (original_lung * side.lung_hu + (1 - original_lung) * wall_hu)
        _synthesize_disease(side, kind, rng)
        synthetic_hu = _compose_hu(side, wall_hu, residual_hu, rng)

        bone = (wall_hu > _MIN_BONE_HU) & (original_lung < 0.1)
        modified = side_mask & ~bone
        np.copyto(hu, synthetic_hu, where=modified)
        np.copyto(self.lung[box], side.lung, where=side_mask)
        self.effusion[box] += side.effusion * modified
        self.pneumothorax[box] += side.pneumothorax * side_mask


def _compose_hu(
    side: Hemithorax, wall_hu: np.ndarray, residual_hu: np.ndarray, rng: Generator
) -> np.ndarray:
    """Return the HU of each voxel's mixture of lung, fluid, air and chest wall, with noise.

    `residual_hu` is what the mixture of lung and wall does not explain in the original scan: a
    dark line along the pleura. Non-aerated lung and fluid have no such line, so it is removed
    next to them, except for a random fraction in some samples.
    """
    noise_hu = rng.standard_normal(wall_hu.shape, np.float32) * rng.uniform(1, 3.3) ** 2
    air_hu = rng.uniform(-1008, -978)
    cavity = side.lung + side.effusion + side.pneumothorax
    hu = side.lung * side.lung_hu + side.effusion * side.fluid_hu
    hu += side.pneumothorax * air_hu + cavity * noise_hu + (1 - cavity) * wall_hu

    content_hu = (side.lung * side.lung_hu - 1000 * side.pneumothorax) / cavity.clip(1e-3)
    opacity = side.smooth_volume(cavity * ((content_hu + 700) / 600).clip(0, 1), 3)
    opacity /= side.smooth_volume(cavity, 3) + 1e-3
    retained_fraction = 0 if rng.random() < 0.6 else rng.uniform(0, 1)
    hu += residual_hu * (1 - opacity * (1 - retained_fraction)) * (1 - side.pneumothorax)
    return hu


def _synthesize_disease(side: Hemithorax, kind: DiseaseKind, rng: Generator) -> None:
    side.fluid_hu = float(np.clip(rng.normal(11, 9), -8, 35))
    match kind:
        case DiseaseKind.PNEUMONECTOMY:
            side.fluid_hu = rng.uniform(-3, 22)
            pleura.synthesize_pneumonectomy(side, rng)
        case DiseaseKind.EMPHYSEMA:
            parenchyma.synthesize_emphysema(side, rng)
        case DiseaseKind.GROUND_GLASS:
            region = 1 if rng.random() < 0.6 else parenchyma.generate_lobe_region(side, rng)
            parenchyma.synthesize_diffuse_ground_glass(side, region, rng)
        case DiseaseKind.EFFUSION:
            _synthesize_accompanying_disease(side, rng, nonaerated_probability=0.5)
            pleura.synthesize_effusion(side, sample_log_uniform(0.012, 0.65, rng), rng)
        case DiseaseKind.PNEUMOTHORAX:
            _synthesize_accompanying_disease(side, rng, nonaerated_probability=0.3)
            pleura.synthesize_pneumothorax(side, rng.uniform(0.17, 0.9) ** 2, rng)
        case _:
            _synthesize_nonaerated_lung(side, kind, rng, has_pleural_disease=False)


def _synthesize_accompanying_disease(
    side: Hemithorax, rng: Generator, *, nonaerated_probability: float
) -> None:
    """Randomly add the parenchymal disease that accompanies an effusion or a pneumothorax."""
    if rng.random() < nonaerated_probability:
        kind = _KINDS_WITH_PLEURAL_DISEASE[rng.choice(len(_KINDS_WITH_PLEURAL_DISEASE))]
        _synthesize_nonaerated_lung(side, kind, rng, has_pleural_disease=True)
    if rng.random() < 0.25:
        region = parenchyma.generate_dependent_region(side, rng.uniform(0.2, 0.7), rng)
        parenchyma.synthesize_diffuse_ground_glass(side, region, rng)


def _synthesize_nonaerated_lung(
    side: Hemithorax, kind: DiseaseKind, rng: Generator, *, has_pleural_disease: bool
) -> None:
    """Add consolidation, atelectasis or a mass.

    Its HU overlap those of fluid, except where nothing but HU could distinguish the two.
    """
    is_mass_or_atelectasis = kind in (DiseaseKind.MASS, DiseaseKind.ATELECTASIS)
    has_bronchograms = rng.random() < (0.2 if is_mass_or_atelectasis else 0.5)
    solid_hu = rng.normal(36, 9) if rng.random() < 0.7 else rng.uniform(12, 95)
    lung_fraction = rng.uniform(0.08, 0.7)
    is_dependent = kind is DiseaseKind.DEPENDENT_CONSOLIDATION
    if kind is DiseaseKind.PATCHY_CONSOLIDATION or (is_dependent and lung_fraction < 0.22):
        solid_hu = max(solid_hu, rng.uniform(22, 36) + (0 if has_bronchograms else 6))
    elif is_dependent and rng.random() < 0.45:
        solid_hu = rng.uniform(-5, 28)
    if has_pleural_disease:
        solid_hu = max(solid_hu, side.fluid_hu + rng.uniform(15, 30))
    elif kind is DiseaseKind.WHOLE_LUNG_CONSOLIDATION and not has_bronchograms:
        solid_hu = max(solid_hu, rng.uniform(27, 36))

    if kind in _DIFFUSE_REGION_GENERATORS:
        region = _DIFFUSE_REGION_GENERATORS[kind](side, lung_fraction, rng)
        if rng.random() < 0.55:
            ground_glass_region = parenchyma.generate_patchy_region(side, rng.uniform(0.3, 1), rng)
            parenchyma.synthesize_diffuse_ground_glass(side, ground_glass_region, rng)
    else:
        region = _ANATOMIC_REGION_GENERATORS[kind](side, rng)
    parenchyma.synthesize_nonaerated_region(
        side, region, solid_hu, rng, has_air_bronchograms=has_bronchograms
    )
