"""The numbers and provenance of a result, without its volumes: the content of `result.json`.

The field names of these classes are the keys of that file.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from pneumetry.errors import ResultWarning
from pneumetry.imaging.metadata import PatientPosition
from pneumetry.imaging.orientation import UPRIGHT, BodyOrientation
from pneumetry.imaging.structures import LESIONS, LUNGS
from pneumetry.imaging.volumes import Scan
from pneumetry.measure.distribution import LesionDistribution
from pneumetry.measure.foci import Focus
from pneumetry.measure.regions import Lobe, Measurements, StructureVolumes
from pneumetry.measure.severity import Severity
from pneumetry.measure.twin import TwinMeasurements
from pneumetry.segmentation.steps import StepInfo

_AFFINE_TOLERANCE_MM = 0.01


@dataclass(frozen=True)
class ScanSummary:
    """The geometry and voxel hash of a scan, without patient identifiers."""

    sha256: str
    format: str
    shape: list[int]
    spacing_mm: list[float]
    #: Maps voxel indices to RAS millimetres.
    affine: list[list[float]]
    axial_axis: int
    position: PatientPosition
    #: False if the lungs are severely truncated.
    whole_lungs: bool
    #: "measured", or "estimated" from an 8-bit image.
    hu: str
    #: The HU of black and of white in that 8-bit image.
    window_hu: tuple[float, float] | None
    resampled: bool
    #: The selected series and the reason, if the input had several.
    selection: str | None
    other_series: list[str]
    #: `None` in a result that was saved before release 0.5.0.
    orientation: BodyOrientation | None = None

    @property
    def effective_orientation(self) -> BodyOrientation:
        """The recorded `orientation`, or else the header's."""
        return self.orientation or UPRIGHT

    def is_same_scan(self, scan: Scan) -> bool:
        """Return whether `scan` has the recorded voxels and geometry."""
        return (
            list(scan.grid.shape) == self.shape
            and np.allclose(scan.grid.affine, self.affine, atol=_AFFINE_TOLERANCE_MM)
            and scan.sha256 == self.sha256
        )


@dataclass(frozen=True)
class LayerProvenance:
    """How a layer or a scalar map was produced."""

    #: Computed by a "model", "given" as a mask, or "corrected" by a user.
    kind: Literal["model", "given", "corrected"]
    #: The steps that computed and refined it, before any correction.
    steps: tuple[StepInfo, ...] = ()
    #: The version of pneumetry that ran those steps.
    release: str = ""
    #: Whether a user's strokes were classified into patterns by density.
    painted_by_density: bool = False
    #: The warnings that arose while it was produced.
    notices: tuple[ResultWarning, ...] = ()

    @property
    def is_user_supplied(self) -> bool:
        """Whether a user supplied or corrected it, in which case no step may replace it."""
        return self.kind != "model"

    def add_warning(self, warning: ResultWarning) -> "LayerProvenance":
        """Return a copy with `warning`, in place of any earlier warning of the same code."""
        others = (other for other in self.notices if other.code != warning.code)
        return replace(self, notices=(*others, warning))


@dataclass(frozen=True, kw_only=True)
class Record:
    """The numbers and provenance of a result."""

    #: The findings, in a few sentences.
    summary: str = ""
    #: The measurements of both lungs, and of each.
    measurements: Measurements
    #: The minimum and maximum involvement over the members of an ensemble.
    lesion_percent_range: tuple[float, float] | None
    #: The measurements of the healthy twin, if the method is "twin".
    twin: TwinMeasurements | None
    #: The measurements of each lobe by name, unless the scan is too short to have lobes.
    lobes: dict[str, Lobe] | None
    #: The volumes of each other layer by side. Each is also an attribute, such as `pleura`.
    structures: dict[str, StructureVolumes]
    #: The connected lesions, largest first. `None` if the stored result predates them.
    foci: list[Focus] | None = None
    #: Where the lesions lie. `None` if the stored result predates it.
    distribution: LesionDistribution | None = None
    #: The grades and the lobar score.
    severity: Severity
    #: Each warning has a stable `code` and a `message`.
    warnings: list[ResultWarning]
    #: The geometry, orientation and voxel hash of the scan.
    scan: ScanSummary
    #: The provenance of each layer, and of each scalar map that a step computed, by name.
    origins: dict[str, LayerProvenance]
    #: The version of each package that affects the numbers.
    versions: dict[str, str]
    #: The duration of each step.
    timings_s: dict[str, float]

    @property
    def edited(self) -> bool:
        """Whether a user has corrected any mask."""
        return any(provenance.kind == "corrected" for provenance in self.origins.values())

    @property
    def method(self) -> StepInfo:
        """The step that segmented the lesions, with the hash of every network in the result."""
        steps = [step for provenance in self.origins.values() for step in provenance.steps]
        models = {name: sha256 for step in steps for name, sha256 in step.models.items()}
        return replace(self.origins[LESIONS.name].steps[0], models=models)

    @property
    def lungs_source(self) -> str:
        """The origin of the lung mask before any correction: "network" or "given"."""
        return "network" if self.origins[LUNGS.name].steps[0].models else "given"

    @property
    def repair_radius_mm(self) -> float | None:
        """The radius of the rolling ball, or `None` if the lungs were not repaired."""
        radii = (step.settings.get("radius_mm") for step in self.origins[LUNGS.name].steps)
        return next((float(radius) for radius in radii if radius), None)

    if not TYPE_CHECKING:  # Otherwise mypy would accept every misspelled attribute.

        def __getattr__(self, name: str) -> Any:
            if name not in (structures := vars(self).get("structures", {})):
                return object.__getattribute__(self, name)
            return _AttributeDict(
                {side: _AttributeDict(volumes) for side, volumes in structures[name].items()}
            )


class _AttributeDict(dict[str, Any]):
    """A dict whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self else object.__getattribute__(self, name)


def extract_record(source: Record) -> Record:
    """Return a plain `Record` with the fields of `source`, which may be of a subclass."""
    return Record(**{field.name: getattr(source, field.name) for field in fields(Record)})


def compute_revision(record: Record) -> str:
    """Return a hash of `record` that is the same before it is saved and after it is loaded."""
    # Loading turns an int in a float field into a float, so every number is hashed as a float.
    content = json.loads(json.dumps(asdict(extract_record(record))), parse_int=float)
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
