"""Score a U-Net model and the bundled lobe model as they ship, in 8 bits, and in fp32.

python benchmarks/quantization.py CASES.csv [MODEL]

Target: each mean Dice within 0.003.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors.torch import load_file

from pneumetry import Model
from pneumetry.evaluation.runner import evaluate_cases
from pneumetry.io.case_list import read_case_list
from pneumetry.pipeline.configuration import Pipeline, PipelineOptions
from pneumetry.segmentation.model import load_model
from pneumetry.training.export import export_onnx
from pneumetry.training.networks.compact_unet import ChestUNet, CompactUNet, LobeUNet


def export_fp32_model(model, directory):
    shutil.copytree(model.folder, directory)
    for name, spec in model.manifest.networks.items():
        extra_outputs = ["orientation"] if name == "chest" else []
        if name == "chest":
            network, shape = ChestUNet(spec), (len(spec.windows_hu), 48, 48, 48)
        elif name == "lobes":
            network, shape = LobeUNet(spec), (spec.channel_count, *spec.shape)
        else:
            network = CompactUNet(spec.channel_count, spec.widths)
            shape = (spec.channel_count, 64, 64)
        network.load_state_dict(load_file(directory / f"{name}.safetensors"))
        example = np.zeros((1, *shape), np.float32)
        export_onnx(network.eval(), example, directory / f"{name}.onnx", *extra_outputs)
    return Model(directory)


def score_models(cases, unet_model, lobe_model):
    pipeline = Pipeline(PipelineOptions(), unet_model, lobe_model=lobe_model)
    return [evaluation.metrics for evaluation in evaluate_cases(cases, pipeline, lambda _: None)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case_list")
    parser.add_argument("model", nargs="?")
    arguments = parser.parse_args()
    cases = [
        case
        for case in read_case_list(arguments.case_list)
        if case.has_scan and (case.lesions or case.lobes or case.effusion)
    ]
    models = load_model(arguments.model, "unet"), load_model(None, "lobes")
    with tempfile.TemporaryDirectory() as directory:
        fp32_models = [
            export_fp32_model(item, Path(directory, item.manifest.method)) for item in models
        ]
        runs = score_models(cases, *models), score_models(cases, *fp32_models)
    for name in sorted({name for metrics in runs[0] for name in metrics if "dice" in name}):
        pairs = np.array([[metrics.get(name) for metrics in run] for run in runs], float)
        pairs = pairs[:, ~np.isnan(pairs).any(axis=0)]
        print(
            f"{name}, {pairs.shape[1]} cases: {pairs[0].mean():.4f} in 8 bits, "
            f"{pairs[1].mean():.4f} in fp32; at most {np.ptp(pairs, axis=0).max():.4f} apart"
        )


if __name__ == "__main__":
    main()
