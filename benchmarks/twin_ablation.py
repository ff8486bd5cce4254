"""Train the twin with each addition in turn, and score each model on the held-out fold.

python benchmarks/twin_ablation.py CASES.csv LUNG_MODEL WORK_DIRECTORY [STEPS]

The case list needs the groups `covid` and `clear`, and a fold 0 that LUNG_MODEL has not seen.
Repeat the command to resume it.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from pneumetry import Model
from pneumetry.evaluation.runner import evaluate_cases
from pneumetry.io.case_list import read_case_list
from pneumetry.pipeline.configuration import Pipeline, PipelineOptions
from pneumetry.training.loop import TrainingBudget
from pneumetry.training.run import TrainingConfig
from pneumetry.training.twin.presets import TWIN_PRESETS, TwinPreset
from pneumetry.training.twin.training import train_twin

COMPACT = TWIN_PRESETS["compact"]
UNLEVELED_SPEC = replace(COMPACT.spec, level_hu=None)
# A run this short needs a larger share of its steps for the warm start and the learning rate decay.
BASELINE_PRESET = TwinPreset(
    replace(UNLEVELED_SPEC, slices=1, guided=False), COMPACT.batch_size, decay_fraction=0.6
)
#: Each entry changes these fields of the preset before it.
ADDITIONS = {
    "plain CycleGAN": {},
    "guided generators": {"spec": replace(UNLEVELED_SPEC, slices=1)},
    "synthetic lesions": {"painted": True, "warm_fraction": 0.5},
    "neighbouring slices": {"spec": UNLEVELED_SPEC},
    "augmentation and noise": {"augment": True, "cycle_noise_hu": COMPACT.cycle_noise_hu},
    "averaged weights": {"averaged_fraction": COMPACT.averaged_fraction},
    "levelling and clearest lung": {
        "spec": COMPACT.spec,
        "clearest_fraction": COMPACT.clearest_fraction,
    },
}


def report_scores(title, cases, model, lung_model, **options):
    pipeline = Pipeline(PipelineOptions(**options), model, lung_model)
    evaluations = evaluate_cases(cases, pipeline, lambda _: None)
    assert not any(evaluation.is_in_training_set for evaluation in evaluations)
    dice, false_percents = (
        [evaluation.metrics[name] for evaluation in evaluations if name in evaluation.metrics]
        for name in ("dice", "false_lesion_percent")
    )
    scores = f"Dice {np.mean(dice):.3f}, clear {np.median(false_percents):.2f}%"
    print(f"{title}, {options}: {scores}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case_list")
    parser.add_argument("lung_model", type=Model)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("steps", type=int, nargs="?", default=1000)
    options = parser.parse_args()
    cases = [case for case in read_case_list(options.case_list) if "medseg" not in case.id]
    domains = [[case for case in cases if case.group == group] for group in ("covid", "clear")]
    held_out_cases = [
        case
        for case in cases
        if case.fold == "0" and (case.is_lesion_free or "coronacases" in case.id)
    ]
    lung_model, preset = options.lung_model, BASELINE_PRESET
    for name in ("covid", "ards"):
        report_scores(
            "thresholds", held_out_cases, None, lung_model, method="threshold", preset=name
        )
    config = TrainingConfig(TrainingBudget(1, options.steps), hold_out="0", lung_model=lung_model)
    for title, changes in ADDITIONS.items():
        preset, directory = (
            replace(preset, **changes),
            options.work_directory / title.replace(" ", "-"),
        )
        if not (directory / "model.json").exists():
            train_twin(*domains, directory, config, lambda _: None, preset)
        for rule in ("paper", "smoothed", "learned") if preset.painted else ("paper", "smoothed"):
            report_scores(title, held_out_cases, directory, lung_model, rule=rule)


if __name__ == "__main__":
    main()
