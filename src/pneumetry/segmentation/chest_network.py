"""The coarse 3D network that segments the whole chest and estimates its orientation."""

from dataclasses import dataclass

import numpy as np

from pneumetry.imaging.grid import Spacing
from pneumetry.imaging.orientation import BodyOrientation
from pneumetry.imaging.resampling import resize_volume
from pneumetry.imaging.threads import get_thread_count
from pneumetry.segmentation.preprocessing import compute_resampled_shape, normalize_hu_window
from pneumetry.segmentation.runtime import OnnxSession, apply_sigmoid

#: A predicted mirroring or reversal overrides the header only from this probability.
_MIN_FLIP_PROBABILITY = 0.8
#: A predicted rotation is accepted if its (cosine, sine) vector is longer than this. The vector
#: shortens as the network's confidence falls.
_MIN_ROTATION_VECTOR_LENGTH = 0.45
#: The network is trained on no fewer slices, so a shorter input is padded.
_MIN_INPUT_SLICE_COUNT = 48
#: Logits are clipped to this magnitude, so that their exponentials do not overflow.
_MAX_LOGIT = 30


@dataclass(frozen=True)
class ChestNetworkSpec:
    """The grid and the channels of the chest network.

    Its first output is a volume of four logits: lung, effusion and pneumothorax, each against the
    background, and whether a voxel is on the side of the first columns. Its second output is the
    cosine and sine of the body's rotation, and the logits of mirroring and of slice reversal.
    """

    voxel_mm: float = 4.0
    #: One input channel each: the full range; fluid against muscle and non-aerated lung; and
    #: pneumothorax against aerated lung.
    windows_hu: tuple[tuple[int, int], ...] = ((-1024, 400), (-70, 130), (-1024, -774))
    #: The number of feature channels at each level.
    widths: tuple[int, ...] = (32, 48, 80, 112)

    @property
    def stride(self) -> int:
        """The number of which each side of the input must be a multiple."""
        return int(2 ** len(self.widths))

    def resample_volume(self, axial: np.ndarray, spacing_mm: Spacing) -> np.ndarray:
        """Return HU on the network's grid, clipped to its first window."""
        shape = compute_resampled_shape(axial.shape, spacing_mm, (self.voxel_mm,) * 3)
        return resize_volume(axial, shape, self.windows_hu[0])

    def build_channels(self, hu: np.ndarray) -> np.ndarray:
        """Return one float32 channel per window, each scaled from -1 to 1."""
        channels = [normalize_hu_window(hu, window_hu) - 1 for window_hu in self.windows_hu]
        return np.stack(channels, dtype=np.float32)


@dataclass(frozen=True)
class ChestProbabilities:
    """The chest network's output: probabilities on its grid, and the body's orientation."""

    lung: np.ndarray
    effusion: np.ndarray
    pneumothorax: np.ndarray
    right_side: np.ndarray
    orientation: BodyOrientation

    def is_single_lung_split(self) -> bool:
        """Return whether the two sides share a wide interface, which two lungs do not."""
        side_signs = (self.lung > 0.5) * np.where(self.right_side > 0.5, np.int8(1), np.int8(-1))
        interface_area = sum(
            np.count_nonzero(np.abs(np.diff(side_signs, axis=axis)) == 2) for axis in range(3)
        )
        # The limit is one face of a cube with half of the lung's volume.
        return bool(interface_area > (np.count_nonzero(side_signs) / 2) ** (2 / 3))


class ChestNetwork(OnnxSession):
    """An inference session of the chest network."""

    def __init__(self, onnx: bytes, spec: ChestNetworkSpec) -> None:
        super().__init__(onnx, get_thread_count())
        self.spec = spec

    def predict_probabilities(self, hu: np.ndarray) -> ChestProbabilities:
        """Run the network on `hu`, which must be on its grid."""
        missing_slice_count = max(_MIN_INPUT_SLICE_COUNT - len(hu), 0)
        padded_hu = np.pad(hu, ((0, missing_slice_count), (0, 0), (0, 0)), "edge")
        logits, orientation_output = self.run_inference_all_outputs(
            self.spec.build_channels(padded_hu), self.spec.stride
        )
        logits = logits[:, : len(hu)]
        odds = np.exp(logits[:3].clip(-_MAX_LOGIT, _MAX_LOGIT))
        lung, effusion, pneumothorax = odds / (1 + odds.sum(axis=0))
        right_side = apply_sigmoid(logits[3])
        orientation = _decode_orientation(orientation_output)
        return ChestProbabilities(lung, effusion, pneumothorax, right_side, orientation)


def _decode_orientation(output: np.ndarray) -> BodyOrientation:
    """Convert the network's second output, ignoring any part of low confidence."""
    cosine, sine = output[:2]
    quarter_turns = 0
    if np.hypot(sine, cosine) > _MIN_ROTATION_VECTOR_LENGTH:
        quarter_turns = round(float(np.arctan2(sine, cosine)) / (np.pi / 2)) % 4
    is_mirrored, is_reversed = (apply_sigmoid(output[2:]) >= _MIN_FLIP_PROBABILITY).tolist()
    return BodyOrientation(quarter_turns, is_reversed, is_mirrored)
