"""The interface of a pipeline step, and the function that runs one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from pneumetry.errors import ResultWarning
from pneumetry.imaging.layers import LayerArrays, get_layer_kinds
from pneumetry.imaging.structures import LayerKind, ScalarMapKind
from pneumetry.imaging.volumes import LabelMap, Scan
from pneumetry.segmentation.prepared_scan import PreparedScan, Thorax


@dataclass(frozen=True)
class StepInfo:
    """The identity of a step, as `result.json` stores it.

    A stored layer is stale if its `StepInfo` differs from the pipeline's in any field other than
    `description`.
    """

    name: str
    #: One sentence for the report.
    description: str = field(compare=False)
    #: For lesions, what classified the patterns: "network", "density" or "given".
    pattern_split: str = ""
    settings: dict[str, str | float] = field(default_factory=dict)
    #: The SHA-256 of each network that the step runs, by the network's name.
    models: dict[str, str] = field(default_factory=dict)
    #: Increment this whenever a change to the step's code changes its output.
    version: int = 1


@dataclass(frozen=True)
class StepContext:
    """The input of a step, in the standard orientation."""

    scan: Scan
    #: The layers that exist so far, by name.
    layers: Mapping[str, LabelMap]
    #: Set only for a step without `inputs`, and only if the chest network can run on the scan.
    thorax: Thorax | None = None


@dataclass(frozen=True)
class StepOutput:
    """The output of a step."""

    #: Axial arrays by the names of the step's `outputs`, omitting any that the scan does not
    #: allow. The caller enforces the constraints between layers.
    volumes: dict[str, np.ndarray]
    #: Warnings that hold until the step's first output is corrected or replaced.
    warnings: tuple[ResultWarning, ...] = ()
    #: The minimum and maximum involvement that the step considers possible.
    lesion_percent_range: tuple[float, float] | None = None


class PipelineStep(Protocol):
    """A computation of layers or scalar maps from a scan and other layers.

    A step whose first output is also an input refines that layer. It runs once, when the layer is
    computed or supplied.
    """

    @property
    def inputs(self) -> tuple[LayerKind, ...]:
        """The layers that must exist before the step runs."""

    @property
    def outputs(self) -> tuple[LayerKind | ScalarMapKind, ...]:
        """The layers and scalar maps that the step computes."""

    @property
    def progress_message(self) -> str:
        """The text to show while the step runs."""

    @property
    def info(self) -> StepInfo:
        """The identity that is recorded in the provenance of each output."""

    def __call__(self, context: StepContext) -> StepOutput: ...


def run_step(step: PipelineStep, prepared: PreparedScan, volumes: LayerArrays) -> StepOutput:
    """Run `step` in the standard orientation, and return its output in the scan's orientation."""
    orientation, scan = prepared.orientation, prepared.standard_scan
    layers = {
        kind.name: LabelMap(orientation.to_standard_view(volumes[kind.name]), scan.grid)
        for kind in get_layer_kinds(volumes)
    }
    output = step(StepContext(scan, layers, None if step.inputs else prepared.thorax))
    restored = {
        name: np.ascontiguousarray(orientation.from_standard_view(values))
        for name, values in output.volumes.items()
    }
    return replace(output, volumes=restored)
