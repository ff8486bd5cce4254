"""Periodic evaluation of a twin in training: curves, sample images and checkpoint selection."""

from dataclasses import asdict
from pathlib import Path

import cv2
import numpy as np
from matplotlib.figure import Figure

from pneumetry.io.csv_writer import write_csv
from pneumetry.training.data.cache import CachedValue
from pneumetry.training.loop import has_crossed_interval
from pneumetry.training.twin.cyclegan_trainer import CycleGanTrainer
from pneumetry.training.twin.domains import DomainSampler
from pneumetry.training.twin.metrics import LabelFreeEvaluator, detect_training_failure
from pneumetry.training.twin.validation import TwinValidationExample, compute_validation_dice

_EVALUATION_INTERVAL_STEPS = 1000
#: A short run is evaluated more often, to reach this count.
_MIN_EVALUATION_COUNT = 10
#: A later checkpoint is selected if its score is within this of the best, which is about its noise.
_SCORE_TOLERANCE = 0.03
_QUALITY_COLUMNS = ("score", "healing", "restoring", "dice")


class MonitoredCycleGanTrainer(CycleGanTrainer):
    """A trainer that maintains `network.best`, and writes its progress to `progress_directory`."""

    def __init__(
        self,
        diseased_domain: DomainSampler,
        healthy_domain: DomainSampler,
        seed: int,
        device: str,
        progress_directory: Path,
        validation_examples: list[CachedValue[TwinValidationExample]],
    ) -> None:
        super().__init__(diseased_domain, healthy_domain, seed, device)
        self._progress_directory = progress_directory
        self._validation_examples = validation_examples
        self._evaluator = LabelFreeEvaluator(self)
        self._losses_since_evaluation: list[dict[str, float]] = []

    def on_step_end(self, previous_fraction_spent: float, fraction_spent: float) -> str | None:
        """If an evaluation is due, append it to `progress.history`, and return its summary."""
        self._losses_since_evaluation.append(self.latest_losses)
        if not self._is_evaluation_due(previous_fraction_spent, fraction_spent):
            return "" if self.progress.steps == 1 else None
        metrics = self._evaluator.compute_metrics()
        row = {"step": self.progress.steps, "score": metrics.score, **asdict(metrics)}
        row |= self._pop_mean_losses()
        row["kept"] = self._should_select_checkpoint(metrics.score, fraction_spent)
        if row["kept"]:
            self.network.best.load_state_dict(self.network.averaged.state_dict())
        summary = f"  healing {metrics.healing:.2f}  harm {metrics.harm_hu:.0f} HU"
        if self._validation_examples:
            row["dice"] = compute_validation_dice(self, self._validation_examples)
            summary += f"  held-out Dice {row['dice']:.3f}"
        self.progress.history.append(row)
        self._write_sample_image()
        self._write_curves()
        if warning := detect_training_failure(self.progress.history, fraction_spent):
            summary += f"\nWarning: {warning}."
        return summary

    def _is_evaluation_due(self, previous_fraction_spent: float, fraction_spent: float) -> bool:
        steps = self.progress.steps
        if steps % _EVALUATION_INTERVAL_STEPS == 0:
            return True
        is_short_run = steps < fraction_spent * _MIN_EVALUATION_COUNT * _EVALUATION_INTERVAL_STEPS
        return (is_short_run or fraction_spent == 1) and has_crossed_interval(
            previous_fraction_spent, fraction_spent, _MIN_EVALUATION_COUNT
        )

    def _pop_mean_losses(self) -> dict[str, float]:
        """Return the mean of each current loss term since the last evaluation, and reset them."""
        step_losses = self._losses_since_evaluation
        self._losses_since_evaluation = []
        return {
            name: float(np.mean([losses[name] for losses in step_losses if name in losses]))
            for name in self.latest_losses
        }

    def _should_select_checkpoint(self, score: float, fraction_spent: float) -> bool:
        if fraction_spent <= self.preset.warm_fraction:  # The warm start is not yet a CycleGAN.
            return False
        selected_scores = (row["score"] for row in self.progress.history if row["kept"])
        return score >= max(selected_scores, default=-np.inf) - _SCORE_TOLERANCE

    def _write_sample_image(self) -> None:
        samples_directory = self._progress_directory / "samples"
        samples_directory.mkdir(parents=True, exist_ok=True)
        _, png = cv2.imencode(".png", self._evaluator.render_sample_grid())
        (samples_directory / f"{self.progress.steps:06}.png").write_bytes(png.data)

    def _write_curves(self) -> None:
        history = self.progress.history
        write_csv(self._progress_directory / "curves.csv", history)
        figure = Figure(figsize=(10, 3.6), layout="constrained")
        panels = {"Losses": tuple(self.latest_losses), "Quality": _QUALITY_COLUMNS}
        for axes, (title, columns) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            for column in columns:
                if rows := [row for row in history if column in row]:
                    steps = [row["step"] for row in rows]
                    axes.plot(steps, [row[column] for row in rows], ".-", label=column)
            axes.set(xlabel="Step", title=title)
            axes.legend(frameon=False)
        figure.savefig(self._progress_directory / "curves.svg", metadata={"Date": None})
