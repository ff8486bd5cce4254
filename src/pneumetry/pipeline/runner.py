"""Running the steps of a pipeline on a scan."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from pneumetry.imaging.structures import LESIONS, SCALAR_MAP_KINDS, LayerKind, ScalarMapKind
from pneumetry.imaging.volumes import Scan
from pneumetry.pipeline.added_lung import fill_added_lung
from pneumetry.pipeline.configuration import Pipeline
from pneumetry.pipeline.draft import ResultDraft
from pneumetry.pipeline.measurement import measure_draft
from pneumetry.pipeline.user_masks import UserMask
from pneumetry.results.record import LayerProvenance
from pneumetry.results.result_data import ResultData
from pneumetry.segmentation.prepared_scan import PreparedScan
from pneumetry.segmentation.steps import PipelineStep, StepOutput, run_step
from pneumetry.version import __version__

_logger = logging.getLogger(__name__)


@dataclass
class StepTimer:
    """Reports each step to `on_progress` as it begins, and accumulates its duration."""

    on_progress: Callable[[str], None] | None = None
    timings_s: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def time_step(self, name: str, progress_message: str) -> Iterator[None]:
        """Add the duration of the `with` block to `timings_s[name]`."""
        if self.on_progress:
            self.on_progress(progress_message)
        start_s = time.perf_counter()
        yield
        self.timings_s[name] = round(self.timings_s.get(name, 0) + time.perf_counter() - start_s, 3)
        _logger.info("%s took %.3f s", progress_message, self.timings_s[name])


def prepare_scan(
    scan: Scan, pipeline: Pipeline, previous: ResultData | None = None
) -> PreparedScan:
    """Return `scan` with the orientation that `previous` recorded, if this release wrote it."""
    is_current = previous and previous.versions["pneumetry"] == __version__
    orientation = previous.scan.orientation if previous and is_current else None
    return PreparedScan(scan, pipeline.lung_model, orientation)


def run_pipeline(
    scan: Scan | PreparedScan,
    pipeline: Pipeline,
    previous: ResultData | None = None,
    *,
    user_masks: Mapping[str, UserMask] | None = None,
    timer: StepTimer | None = None,
) -> ResultData:
    """Segment and measure `scan`.

    `user_masks` replace the output of the steps. Given a `previous` result of the same scan, only
    the stale steps run, and every layer that a user supplied or corrected is kept.
    """
    prepared = scan if isinstance(scan, PreparedScan) else prepare_scan(scan, pipeline, previous)
    draft, timer = ResultDraft(prepared.scan, previous), timer or StepTimer()
    for name, mask in (user_masks or {}).items():
        if name not in draft.provenance or draft.provenance[name].kind != "corrected":
            draft.replace_volume(name, mask.codes, mask.provenance)
    output_names = {kind.name for step in pipeline.steps for kind in step.outputs}
    for name in (SCALAR_MAP_KINDS.keys() & draft.provenance.keys()) - output_names:
        draft.remove_volume(name)  # It is the map of a method that no longer runs.

    for step in pipeline.steps:
        if step.inputs and not _is_refinement(step):
            draft.enforce_layer_constraints()
        if stale_names := [k.name for k in step.outputs if _is_stale(k, step, pipeline, draft)]:
            with timer.time_step(step.outputs[0].name, step.progress_message):
                _store_output(draft, step, run_step(step, prepared, draft.volumes), stale_names)
    draft.enforce_layer_constraints()
    fill_added_lung(draft, pipeline, prepared)

    with timer.time_step("measure", "Measuring"):
        result = measure_draft(draft, prepared, pipeline.options.significant_consolidation_percent)
    return replace(
        result,
        timings_s=(previous.timings_s if previous else {}) | timer.timings_s,
        model_directories=pipeline.model_directories,
    )


def _is_refinement(step: PipelineStep) -> bool:
    return step.outputs[0] in step.inputs


def _is_stale(
    kind: LayerKind | ScalarMapKind, step: PipelineStep, pipeline: Pipeline, draft: ResultDraft
) -> bool:
    """Return whether `step` has to compute its output `kind`."""
    if _is_refinement(step):
        return kind.name in draft.replaced_names
    if (provenance := draft.provenance.get(kind.name)) is None:
        return True
    if provenance.is_user_supplied:
        return False
    expected_steps = tuple(other.info for other in pipeline.steps if kind in other.outputs)
    return (provenance.steps, provenance.release) != (expected_steps, __version__) or any(
        draft.has_changed(layer.name) for layer in step.inputs
    )


def _store_output(
    draft: ResultDraft, step: PipelineStep, output: StepOutput, names: list[str]
) -> None:
    """Replace the volumes `names` by those of `output`, and record their provenance."""
    for name in names:
        if _is_refinement(step):
            refined = draft.provenance[name]
            provenance = replace(refined, steps=(*refined.steps, step.info))
        else:
            warnings = output.warnings if name == step.outputs[0].name else ()
            provenance = LayerProvenance("model", (step.info,), __version__, notices=warnings)
        if name in output.volumes:
            draft.replace_volume(name, output.volumes[name], provenance)
        elif name in draft.volumes:
            draft.remove_volume(name)
    if LESIONS.name in names:
        draft.step_lesion_percent_range = output.lesion_percent_range
