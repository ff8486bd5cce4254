"""Network inference with ONNX Runtime."""

import os
from functools import cache

import numpy as np

from pneumetry.errors import InputError
from pneumetry.imaging.grid import BoundingBox, compute_bounding_box
from pneumetry.imaging.threads import map_in_threads
from pneumetry.segmentation.preprocessing import SliceNetworkSpec

# The runtime reads this when it is imported, and child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import (
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
)

ONNX_RUNTIME_VERSION: str = onnxruntime.__version__
#: In order of preference. Only the runtime's GPU package has the first.
_EXECUTION_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
#: A network that has the lung mask as a channel runs on the lungs and at least this margin.
_MIN_LUNG_MARGIN_PX = 10


@cache
def _register_shared_allocator() -> None:
    """Create one memory arena for all sessions. Each would otherwise retain its peak usage."""
    allocator_type = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory_type = onnxruntime.OrtMemType.DEFAULT
    memory_info = onnxruntime.OrtMemoryInfo("Cpu", allocator_type, 0, memory_type)
    onnxruntime.create_and_register_allocator(memory_info, onnxruntime.OrtArenaCfg({}))


class OnnxSession:
    """An inference session of a 2D or 3D network.

    `thread_count` is the number of threads within one run. The 2D networks use 1 and run one slice
    per core, which is faster and gives the same output for any number of cores.
    """

    def __init__(self, onnx: bytes, thread_count: int = 1) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.use_env_allocators", "1")
        _register_shared_allocator()
        available_providers = onnxruntime.get_available_providers()
        providers = [name for name in _EXECUTION_PROVIDERS if name in available_providers]
        try:
            self._session = onnxruntime.InferenceSession(onnx, options, providers)
        except (InvalidProtobuf, InvalidArgument, InvalidGraph) as error:
            raise InputError(
                f"An ONNX file of the model is damaged ({type(error).__name__}). Copy the model "
                "directory again.",
                code="corrupt_model",
            ) from None

    def run_inference(self, channels: np.ndarray, stride: int) -> np.ndarray:
        """Return the first output of `run_inference_all_outputs`."""
        return self.run_inference_all_outputs(channels, stride)[0]

    def run_inference_all_outputs(self, channels: np.ndarray, stride: int) -> list[np.ndarray]:
        """Run the network on one image or volume, which is padded to a multiple of `stride`.

        The first output is cropped to the input's size. Any further outputs describe the input as
        a whole. Neither `channels` nor the outputs have a batch axis.
        """
        sizes = channels.shape[1:]
        if any(size % stride for size in sizes):
            # Padding with air would connect a truncated lung to the air outside the body.
            padding = [(0, 0), *((0, -size % stride) for size in sizes)]
            channels = np.pad(channels, padding, "edge")
        spatial_output, *global_outputs = self._session.run(None, {"image": channels[None]})
        return [spatial_output[0, :, *map(slice, sizes)], *(batch[0] for batch in global_outputs)]


def apply_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the logistic function of `logits`, in a form that cannot overflow."""
    return 0.5 + 0.5 * np.tanh(logits / 2)


class SliceNetwork(OnnxSession):
    """An inference session of a 2D segmentation network."""

    def __init__(self, onnx: bytes, spec: SliceNetworkSpec) -> None:
        super().__init__(onnx)
        self.spec = spec

    def predict_probabilities(
        self, hu: np.ndarray, slice_mm: float, lungs: np.ndarray | None = None
    ) -> np.ndarray:
        """Return both outputs as probabilities, shaped (2, *hu.shape).

        `hu` is on the network's grid, with slices `slice_mm` apart. The output is 0 in each slice
        in which `lungs` is all zero. If `spec.sees_lungs`, then `lungs` is each voxel's fraction
        of lung, and the output is also 0 far from it.
        """
        spec = self.spec
        probabilities = np.zeros((2, *hu.shape), np.float32)

        def predict_slice(index: int) -> None:
            rows, columns = np.s_[:, :]
            lung_fraction = None
            if lungs is not None and spec.sees_lungs:
                rows, columns = _compute_aligned_box(lungs[index], spec.stride)
                lung_fraction = lungs[index, rows, columns]
            stack_hu = spec.extract_context_slices(hu[:, rows, columns], index, slice_mm)
            logits = self.run_inference(spec.build_channels(stack_hu, lung_fraction), spec.stride)
            probabilities[:, index, rows, columns] = apply_sigmoid(logits)

        indices = (index for index in range(len(hu)) if lungs is None or lungs[index].any())
        map_in_threads(predict_slice, indices)
        return probabilities


def _compute_aligned_box(lung: np.ndarray, stride: int) -> BoundingBox:
    """Return the rows and columns around `lung`, extended to multiples of `stride`.

    Cropping at those multiples does not shift the network's downsampled grids.
    """
    box = compute_bounding_box(lung[None], (0, _MIN_LUNG_MARGIN_PX, _MIN_LUNG_MARGIN_PX))[1:]
    return tuple(
        slice(span.start - span.start % stride, span.stop + -span.stop % stride) for span in box
    )
