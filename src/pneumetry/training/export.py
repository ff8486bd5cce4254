"""Writing a trained network as safetensors and as ONNX."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

import pneumetry.segmentation.runtime  # noqa: F401 (it disables ONNX Runtime's telemetry)

_CALIBRATION_BATCH_COUNT = 12
_ONNX_OPSET_VERSION = 17


def save_weights(network: torch.nn.Module, path: Path) -> None:
    """Write the state dict of `network` as safetensors, for fine-tuning."""
    tensors = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    path.write_bytes(save(tensors))


def export_onnx(
    network: torch.nn.Module, images: np.ndarray, path: Path, *extra_output_names: str
) -> None:
    """Trace `network` on the first of `images`, and write it with dynamic batch and spatial axes.

    `extra_output_names` names the outputs after the first, which have no spatial axes.
    """
    spatial_dims = images.ndim - 2
    spatial_axis_names = ("slices", "rows", "columns")[-spatial_dims:]
    dynamic_axes = {0: "batch", **dict(enumerate(spatial_axis_names, 2))}
    # The tracing exporter is deprecated, but its successor writes source paths into the file.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (torch.from_numpy(images[:1]),),
            path,
            input_names=["image"],
            output_names=["output", *extra_output_names],
            dynamic_axes={"image": dynamic_axes, "output": dynamic_axes},
            opset_version=_ONNX_OPSET_VERSION,
            dynamo=False,
        )


def export_quantized_onnx(
    network: torch.nn.Module,
    sample_images: Callable[[np.random.Generator], np.ndarray],
    path: Path,
    *extra_output_names: str,
) -> None:
    """Write `network` as 8-bit ONNX, calibrated on the batches that `sample_images` returns.

    The first layer, which reads HU, and the head, which locates boundaries, stay in 32 bits.
    """
    import onnx
    from onnxruntime import quantization

    calibration_inputs = (
        {"image": sample_images(np.random.default_rng(seed))}
        for seed in range(_CALIBRATION_BATCH_COUNT)
    )

    class CalibrationReader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(calibration_inputs, None)

    export_onnx(network, sample_images(np.random.default_rng(0)), path, *extra_output_names)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    node_names = [node.name for node in onnx.load(path).graph.node]
    first_relu = next(index for index, name in enumerate(node_names) if name.endswith("/Relu"))
    head_start = next(index for index, name in enumerate(node_names) if name.startswith("/head"))
    quantization.quantize_static(
        path,
        path,
        CalibrationReader(),
        per_channel=True,
        # With 7-bit weights, processors without VNNI cannot overflow, and give the same sums.
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_exclude=node_names[: first_relu + 1] + node_names[head_start:],
    )
