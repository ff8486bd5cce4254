"""Pneumetry measures pneumonia on chest CT. It is research software, not a medical device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pneumetry.version import __version__ as __version__

if TYPE_CHECKING:
    from pneumetry.api import Result, analyze, correct, load_result
    from pneumetry.errors import InputError
    from pneumetry.followup.change import Change
    from pneumetry.followup.comparison import compare
    from pneumetry.imaging.volumes import LabelMap, Scan
    from pneumetry.io.scans import read_scan
    from pneumetry.segmentation.lungs.repair import repair_lungs
    from pneumetry.segmentation.model import Model
    from pneumetry.study.batch.runner import batch
    from pneumetry.study.cohort.write import cohort
    from pneumetry.study.study import Study, load_study

__all__ = [
    "Change",
    "InputError",
    "LabelMap",
    "Model",
    "Result",
    "Scan",
    "Study",
    "analyze",
    "batch",
    "cohort",
    "compare",
    "correct",
    "load_result",
    "load_study",
    "read_scan",
    "repair_lungs",
]

#: Each public name is imported on first use, so that the command line starts quickly.
_DEFINING_MODULES = {
    "Change": "followup.change",
    "compare": "followup.comparison",
    "InputError": "errors",
    "LabelMap": "imaging.volumes",
    "Model": "segmentation.model",
    "Result": "api",
    "Scan": "imaging.volumes",
    "Study": "study.study",
    "analyze": "api",
    "batch": "study.batch.runner",
    "cohort": "study.cohort.write",
    "correct": "api",
    "load_result": "api",
    "load_study": "study.study",
    "read_scan": "io.scans",
    "repair_lungs": "segmentation.lungs.repair",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'pneumetry' has no attribute {name!r}")
    return getattr(import_module(f"pneumetry.{_DEFINING_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
