from dataclasses import replace

import pytest
from result_helpers import erase_lesions

from pneumetry.pipeline.configuration import Pipeline, PipelineOptions
from pneumetry.pipeline.runner import StepTimer, run_pipeline


def run_pipeline_again(previous, **options):
    """Return the new result, and the progress message of each step that ran."""
    messages, pipeline = [], Pipeline(PipelineOptions(**options))
    result = run_pipeline(previous.image, pipeline, previous, timer=StepTimer(messages.append))
    return result, messages


def test_run_pipeline_skips_current_steps(result):
    assert run_pipeline_again(result)[1] == ["Measuring"]


def test_run_pipeline_reruns_only_step_of_changed_method(result):
    ensemble_result, messages = run_pipeline_again(result, method="ensemble")
    assert messages == ["Finding lesions", "Measuring"]
    assert "uncertainty" in ensemble_result.maps
    assert "uncertainty" not in run_pipeline_again(ensemble_result)[0].maps


@pytest.mark.parametrize(
    ("changes", "expected_messages"),
    [
        ({"description": "Another wording."}, ["Measuring"]),
        ({"version": 0}, ["Finding lesions", "Measuring"]),
    ],
)
def test_run_pipeline_compares_step_version_and_not_description(result, changes, expected_messages):
    provenance = result.origins["lesions"]
    provenance = replace(provenance, steps=(replace(provenance.steps[0], **changes),))
    previous = replace(result, origins=result.origins | {"lesions": provenance})
    assert run_pipeline_again(previous)[1] == expected_messages


def test_run_pipeline_keeps_corrected_layer(result):
    rerun, messages = run_pipeline_again(
        erase_lesions(result), method="threshold", repair_lungs=True
    )
    assert "Repairing the lungs" in messages
    assert "Finding lesions" not in messages
    assert rerun.edited
    assert not rerun.lesions.axial[result.lungs.axial > 0].any()
