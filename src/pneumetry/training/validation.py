"""Scoring a trained model on its held-out cases."""

from dataclasses import asdict, replace

from pneumetry.evaluation.runner import evaluate_cases, summarize_metrics
from pneumetry.io.case_list import CaseListEntry
from pneumetry.pipeline.configuration import Pipeline, PipelineOptions
from pneumetry.segmentation.model import Model
from pneumetry.stats.bootstrap import BootstrapSummary
from pneumetry.training.loop import TrainingProgressCallback
from pneumetry.training.run import save_manifest


def validate_trained_model(
    model: Model,
    lung_model: Model | None,
    held_out_cases: list[CaseListEntry],
    on_progress: TrainingProgressCallback,
) -> dict[str, BootstrapSummary]:
    """Return each metric over the labelled held-out cases, and save it in the model's manifest.

    A case is excluded, with a warning, if it fails or if any of the networks was trained on it.
    """
    labeled_cases = [case for case in held_out_cases if case.has_reference]
    if not labeled_cases:
        on_progress("No labelled case was held out, so the model has no scores.")
        return {}
    if model.manifest.method == "lobes":
        pipeline = Pipeline(PipelineOptions(), None, lung_model, model)
    else:
        pipeline = Pipeline(PipelineOptions(), model, lung_model)
    evaluations = evaluate_cases(labeled_cases, pipeline, on_progress)
    for evaluation in evaluations:
        if evaluation.error_message or evaluation.is_in_training_set:
            reason = evaluation.error_message or "The model or its lung model was trained on it."
            on_progress(f"Warning: {evaluation.case.id} is not scored. {reason}")
    summaries = summarize_metrics(
        [evaluation for evaluation in evaluations if not evaluation.is_in_training_set]
    )
    if summaries:
        scores = {name: asdict(summary) for name, summary in summaries.items()}
        save_manifest(replace(model.manifest, scores=scores), model.folder)
    return summaries
