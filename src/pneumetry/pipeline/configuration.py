"""The options of an analysis, and the steps and models that they select."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from pneumetry.errors import InputError
from pneumetry.imaging.structures import LESIONS
from pneumetry.io.validation import check_window
from pneumetry.measure.severity import SIGNIFICANT_CONSOLIDATION_PERCENT
from pneumetry.results.record import Record
from pneumetry.segmentation.lesions.cross_check import CrossCheckedSegmenter
from pneumetry.segmentation.lesions.density_correction import DensityCorrectedSegmenter
from pneumetry.segmentation.lesions.ensemble import EnsembleSegmenter
from pneumetry.segmentation.lesions.threshold import ThresholdSegmenter
from pneumetry.segmentation.lesions.twin import TwinSegmenter
from pneumetry.segmentation.lesions.unet import UNetSegmenter
from pneumetry.segmentation.lobes.segmenter import LobeSegmenter
from pneumetry.segmentation.lungs import repair
from pneumetry.segmentation.lungs.segmenter import LungSegmenter
from pneumetry.segmentation.model import Model, ModelSource, load_model
from pneumetry.segmentation.steps import PipelineStep

#: The display name of each lesion segmentation method.
METHOD_TITLES = {"unet": "U-Net", "ensemble": "Ensemble", "twin": "Twin", "threshold": "Threshold"}
#: The options that apply to a single method, with that method.
_METHOD_OPTIONS = {"preset": "threshold", "rule": "twin"}


@dataclass(frozen=True, kw_only=True)
class PipelineOptions:
    """The options that do not depend on the scan.

    They are validated on construction, so that a batch is refused before its first case.
    """

    #: A key of `METHOD_TITLES`. By default, it is the model's method.
    method: str | None = None
    #: The HU ranges of the threshold method: "covid", the default, or "ards".
    preset: str | None = None
    #: The rule that turns the twin's difference map into a mask.
    rule: str | None = None
    #: The HU of black and of white, for an 8-bit volume.
    window: tuple[float, float] | None = None
    repair_lungs: bool = False
    #: Setting this implies `repair_lungs`.
    repair_radius_mm: float | None = None
    significant_consolidation_percent: float = SIGNIFICANT_CONSOLIDATION_PERCENT

    def __post_init__(self) -> None:
        if self.method not in (None, *METHOD_TITLES):
            raise InputError(
                f"There is no method {self.method!r}. Choose from: {', '.join(METHOD_TITLES)}.",
                code="unknown_method",
            )
        if not 0 < self.significant_consolidation_percent <= 100:
            raise InputError(
                "`significant_consolidation_percent=` must be above 0 and at most 100, but is "
                f"{self.significant_consolidation_percent:g}.",
                code="invalid_consolidation_threshold",
            )
        if self.window is not None:
            check_window(self.window)
        if self.repair_radius_mm is not None:
            repair.check_repair_radius(self.repair_radius_mm)
        elif self.repair_lungs:
            object.__setattr__(self, "repair_radius_mm", repair.DEFAULT_REPAIR_RADIUS_MM)


class Pipeline:
    """The steps of an analysis with their models loaded, ready for any number of scans.

    If `options.method` is not set, `model` selects the method. `lung_model` defaults to `model`
    if that is a U-Net, and every other model defaults to the bundled one.
    """

    def __init__(
        self,
        options: PipelineOptions,
        model: ModelSource | None = None,
        lung_model: ModelSource | None = None,
        lobe_model: ModelSource | None = None,
    ) -> None:
        if model is not None and model != "bundled" and not isinstance(model, Model):
            model = Model(model)
        method = options.method or (model.manifest.method if isinstance(model, Model) else "unet")
        _check_method_options(method, options)
        self.options = options
        self.model = load_model(model, "unet" if method == "threshold" else method)
        if lung_model is None and self.model.manifest.method == "unet":
            lung_model = self.model
        self.lung_model = load_model(lung_model, "unet", "lung_model")
        self.lobe_model = load_model(lobe_model, "lobes", "lobe_model")
        if method == "threshold":  # It runs no lesion network.
            self.model = self.lung_model
        self.lesion_step = self._build_lesion_step(method)
        #: In order of execution.
        self.steps: list[PipelineStep] = [LungSegmenter(self.lung_model)]
        if options.repair_radius_mm is not None:
            self.steps.append(repair.LungRepairStep(options.repair_radius_mm))
        self.steps += [self.lesion_step, LobeSegmenter(self.lobe_model)]

    def _build_lesion_step(self, method: str) -> PipelineStep:
        match method:
            case "unet":
                return DensityCorrectedSegmenter(UNetSegmenter(self.model))
            case "ensemble":
                return DensityCorrectedSegmenter(EnsembleSegmenter(self.model))
            case "twin":
                twin = TwinSegmenter(self.model, self.options.rule)
                return CrossCheckedSegmenter(twin, UNetSegmenter(self.lung_model))
            case _:
                return ThresholdSegmenter(self.options.preset or "covid")

    @classmethod
    def from_record(cls, record: Record, model_directories: Mapping[str, str]) -> Pipeline:
        """Return the pipeline that produced `record`, with the models in `model_directories`.

        The bundled models replace the user's if those have been moved or retrained since. If the
        lesions were supplied as a mask, the method is the default one.
        """
        recorded = record.method
        settings = {name: str(value) for name, value in recorded.settings.items()}
        options = PipelineOptions(
            method=None if recorded.name == "given" else recorded.name,
            preset=settings.get("preset"),
            rule=settings.get("rule"),
            repair_radius_mm=record.repair_radius_mm,
            significant_consolidation_percent=record.severity.significant_consolidation_percent,
        )
        if model_directories:
            with suppress(InputError):
                pipeline = cls(options, **{"lung_model": "bundled", **model_directories})
                recorded_hashes = record.origins[LESIONS.name].steps[0].models
                if recorded_hashes.items() <= pipeline.model_hashes.items():
                    return pipeline
        return cls(options)

    @property
    def model_hashes(self) -> dict[str, str]:
        """The SHA-256 of each network that runs, by the network's name."""
        return {name: sha256 for step in self.steps for name, sha256 in step.info.models.items()}

    @property
    def model_directories(self) -> dict[str, str]:
        """The absolute directory of each model that is not bundled, by its parameter's name."""
        models = {"model": self.model, "lung_model": self.lung_model, "lobe_model": self.lobe_model}
        return {name: str(model.own_folder) for name, model in models.items() if model.own_folder}


def _check_method_options(method: str, options: PipelineOptions) -> None:
    if method == "lobes":
        raise InputError(
            "`model=` names a model from `train lobes`. Give it as `lobe_model=`.",
            code="wrong_model_kind",
        )
    for option, required_method in _METHOD_OPTIONS.items():
        if getattr(options, option) is not None and method != required_method:
            raise InputError(
                f"`{option}=` requires `method={required_method!r}`, but the method is {method}. "
                "Change the method, or omit the option.",
                code="option_requires_method",
            )
