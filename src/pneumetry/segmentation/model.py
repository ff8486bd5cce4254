"""Model directories: one ONNX file per network, and the manifest that describes them."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

from pneumetry.errors import InputError, check_format_version
from pneumetry.segmentation.chest_network import ChestNetwork, ChestNetworkSpec
from pneumetry.segmentation.preprocessing import LobeNetworkSpec, SliceNetworkSpec
from pneumetry.segmentation.runtime import SliceNetwork
from pneumetry.segmentation.twin_generator import GeneratorSpec, TwinGenerator

MODEL_FORMAT_VERSION = 2
MANIFEST_FILENAME = "model.json"
#: It contains one model directory per method.
BUNDLED_WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
#: The class that specifies a network, by the network's `kind` in the manifest.
_SPEC_TYPES_BY_KIND: dict[str, type] = {
    "chest": ChestNetworkSpec,
    "slices": SliceNetworkSpec,
    "generator": GeneratorSpec,
    "lobes": LobeNetworkSpec,
}
_REQUIRED_NETWORKS_BY_METHOD = {
    "unet": {"lungs", "lesions"},
    "ensemble": {"member-1"},
    "twin": {"heal", "sicken"},
    "lobes": {"lobes"},
}


@dataclass(frozen=True)
class TrainingScanFingerprint:
    """A scan that a model was trained on, described without any patient identifier."""

    sha256: str
    #: From `measure.fingerprint.compute_lung_profile`. It matches a converted or resampled copy.
    lung_profile: list[int]


@dataclass(frozen=True)
class ModelManifest:
    """The content of `model.json`."""

    #: "unet", "ensemble", "twin" or "lobes".
    method: str
    #: The specification of each network, by its name. The classes are in `_SPEC_TYPES_BY_KIND`.
    networks: dict[str, Any]
    #: What classifies a lesion as ground-glass opacity or consolidation.
    patterns: Literal["network", "density"]
    trained_on: list[TrainingScanFingerprint]
    #: How each network was trained. Inference does not use it.
    training: dict[str, Any] = field(default_factory=dict)
    #: The scores on held-out cases. Inference does not use them.
    scores: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        """Serialize the manifest in the current format."""
        stored: dict[str, Any] = {"format_version": MODEL_FORMAT_VERSION, **asdict(self)}
        kinds_by_type = {spec_type: kind for kind, spec_type in _SPEC_TYPES_BY_KIND.items()}
        for name, spec in self.networks.items():
            stored["networks"][name]["kind"] = kinds_by_type[type(spec)]
        return json.dumps(stored, indent=1, allow_nan=False) + "\n"

    @classmethod
    def from_json(cls, text: bytes) -> ModelManifest:
        """Parse a manifest of any released format. Raise `InputError` if its format is newer."""
        stored = json.loads(text)
        check_format_version(stored.get("format_version"), MODEL_FORMAT_VERSION, "model")
        if stored["format_version"] == 1:
            stored = _migrate_manifest_from_format_1(stored)
        return cls(
            method=stored["method"],
            networks={name: _parse_network_spec(spec) for name, spec in stored["networks"].items()},
            patterns=stored["patterns"],
            trained_on=[TrainingScanFingerprint(**scan) for scan in stored["trained_on"]],
            training=stored["training"],
            scores=stored["scores"],
        )


def _migrate_manifest_from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Return `stored` in format 2. In format 1, the method implies the `kind` of every network."""
    kind = "generator" if stored["method"] == "twin" else "slices"
    networks = {name: {"kind": kind, **spec} for name, spec in stored["networks"].items()}
    return {**stored, "format_version": 2, "networks": networks}


def _parse_network_spec(stored_spec: dict[str, Any]) -> Any:
    values = {name: _convert_lists_to_tuples(value) for name, value in stored_spec.items()}
    spec_type = _SPEC_TYPES_BY_KIND[values.pop("kind")]
    return spec_type(**values)


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


class Model:
    """A trained model. Load it once to analyze many scans.

    The files are read at once. Each network's inference session is created on first use, and is
    then reused.

    Args:
        folder: A model directory that `pneumetry train` has written. By default, it is that of
            the bundled U-Net.
        manifest: The manifest to use instead of the directory's `model.json`. Training passes
            this before it has written that file.

    Raises:
        InputError: `model.json` or an ONNX file is missing or unreadable, or a newer release
            wrote the model.

    Examples:
        ```python
        model = pneumetry.Model("my-model")
        results = [pneumetry.analyze(path, model=model) for path in ("a.nii.gz", "b.nii.gz")]
        ```
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] = BUNDLED_WEIGHTS_DIRECTORY / "unet",
        manifest: ModelManifest | None = None,
    ) -> None:
        #: The model directory.
        self.folder = Path(folder)
        #: The content of `model.json`.
        self.manifest = manifest or _read_manifest(self.folder)
        names = {*self.manifest.networks, *_REQUIRED_NETWORKS_BY_METHOD[self.manifest.method]}
        #: The content of each network's ONNX file, by the network's name.
        self.onnx = {name: _read_onnx_file(self.folder, name) for name in sorted(names)}
        #: A function that returns the `SliceNetwork` of a name.
        self.network = cache(self._create_slice_network)
        #: A function that returns the `TwinGenerator` of a name.
        self.generator = cache(self._create_generator)

    @property
    def own_folder(self) -> Path | None:
        """The absolute model directory, or `None` if bundled: that path varies by installation."""
        return None if self.folder.parent == BUNDLED_WEIGHTS_DIRECTORY else self.folder.resolve()

    @cached_property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each network's ONNX file, by the network's name."""
        return {name: hashlib.sha256(onnx).hexdigest() for name, onnx in self.onnx.items()}

    @cached_property
    def chest(self) -> ChestNetwork | None:
        """The chest network, or `None`. Only a U-Net model of release 0.4 or later has one."""
        spec = self.manifest.networks.get("chest")
        return ChestNetwork(self.onnx["chest"], spec) if spec else None

    def spec(self, name: str) -> SliceNetworkSpec:
        """Return the specification of the slice network `name`, such as "lungs" or "lesions"."""
        spec = self.manifest.networks[name]
        assert isinstance(spec, SliceNetworkSpec)
        return spec

    def _create_slice_network(self, name: str) -> SliceNetwork:
        return SliceNetwork(self.onnx[name], self.spec(name))

    def _create_generator(self, name: str) -> TwinGenerator:
        spec = self.manifest.networks[name]
        assert isinstance(spec, GeneratorSpec)
        return TwinGenerator(self.onnx[name], spec)


#: A model, its directory, or "bundled".
ModelSource = str | os.PathLike[str] | Model


def load_model(source: ModelSource | None, method: str, parameter_name: str = "model") -> Model:
    """Return the model that `source` names, or the bundled one if it is `None` or "bundled".

    Raise `InputError`, naming the keyword `parameter_name`, if the model is not for `method`.
    """
    if source is None or source == "bundled":
        return _load_bundled_model(method)
    model = source if isinstance(source, Model) else Model(source)
    if model.manifest.method != method:
        raise InputError(
            f"`{parameter_name}=` needs a model from `train {method}`, but this one is from "
            f"`train {model.manifest.method}`. Choose another directory, or change the method.",
            code="wrong_model_kind",
        )
    return model


@cache
def _load_bundled_model(method: str) -> Model:
    return Model(BUNDLED_WEIGHTS_DIRECTORY / method)


def _read_manifest(directory: Path) -> ModelManifest:
    try:
        manifest = ModelManifest.from_json((directory / MANIFEST_FILENAME).read_bytes())
        if manifest.method in _REQUIRED_NETWORKS_BY_METHOD:
            return manifest
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    raise _make_incomplete_model_error(MANIFEST_FILENAME)


def _read_onnx_file(directory: Path, network_name: str) -> bytes:
    filename = f"{network_name}.onnx"
    try:
        return (directory / filename).read_bytes()
    except (OSError, ValueError):
        raise _make_incomplete_model_error(filename) from None


def _make_incomplete_model_error(filename: str) -> InputError:
    return InputError(
        f"The model directory lacks a readable {filename}. Choose a directory in which "
        "`pneumetry train` has finished.",
        code="incomplete_model",
    )
