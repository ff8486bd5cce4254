"""Score every case with the models from `scripts/rebuild-weights` that held out its fold.

python benchmarks/held_out.py CASES.csv WORK_DIRECTORY [--method unet|ensemble] [--only TEXT...]

This prints a line for each scan, and then the mean, median and range of each metric by category.
"""

import argparse
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np

import pneumetry
from pneumetry.evaluation.metrics import compute_case_metrics
from pneumetry.io.case_list import read_case_list
from pneumetry.io.reference_masks import read_reference_masks

REPORTED_METRICS = (
    "dice",
    "surface_dice",
    "absolute_percent_error",
    "lesion_inside_lungs",
    "false_lesion_percent",
    "ground_glass_dice",
    "consolidation_dice",
    "lung_dice",
    "effusion_dice",
    "effusion_as_lesion",
)


def get_category(case):
    if case.is_lesion_free:
        return "clear"
    if not (case.lesions or case.patterns):
        return "effusion" if case.effusion else "unlabelled"
    return case.id.split("_")[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case_list")
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--method", default="unet")
    parser.add_argument("--only", nargs="+", default=[""], help="cases whose id holds this text")
    options = parser.parse_args()
    load_model = cache(lambda name: pneumetry.Model(options.work_directory / name))
    values_by_metric = defaultdict(list)
    for case in read_case_list(options.case_list):
        if not any(text in case.id for text in options.only):
            continue
        result = pneumetry.analyze(
            case.image,
            model=load_model(f"{options.method}-{case.fold}"),
            lung_model=load_model(f"unet-{case.fold}"),
        )
        metrics = compute_case_metrics(result, read_reference_masks(case, result.image))
        metrics = {
            name: metrics[name] for name in REPORTED_METRICS if metrics.get(name) is not None
        }
        if "pleura" in result.structures:
            metrics |= result.structures["pleura"]["both"]
            print(
                f"{case.id:24} {result.measurements.both.lesion_percent:5.2f}%",
                result.severity.extent,
                *(f"{name} {round(value, 3):g}" for name, value in metrics.items()),
                *(warning.code for warning in result.warnings),
                flush=True,
            )
        for name, value in metrics.items():
            values_by_metric[get_category(case), name].append(value)
    for (category, name), values in sorted(values_by_metric.items()):
        statistics = (np.mean, np.median, min, max)
        cells = (f"{statistic.__name__} {statistic(values):.3f}" for statistic in statistics)
        print(f"{category:12}{name:24}n {len(values):<3}", *cells)


if __name__ == "__main__":
    main()
