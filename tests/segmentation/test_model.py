import json
import shutil
from pathlib import Path

import pytest
from assertions import assert_input_error

from pneumetry import Model
from pneumetry.segmentation.model import MODEL_FORMAT_VERSION, ModelManifest

SAMPLES_DIRECTORY = Path(__file__).parents[1] / "samples"


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(SAMPLES_DIRECTORY / "model-2", tmp_path / "model")


@pytest.mark.parametrize(
    ("sample_name", "expected_kind"),
    [("model-1", "slices"), ("ensemble-1", "slices"), ("twin-1", "generator")],
)
def test_format_1_manifest_is_migrated_to_current_format(sample_name, expected_kind):
    manifest = Model(SAMPLES_DIRECTORY / sample_name).manifest
    stored = json.loads(manifest.to_json())
    assert stored["format_version"] == MODEL_FORMAT_VERSION
    assert {spec["kind"] for spec in stored["networks"].values()} == {expected_kind}
    assert ModelManifest.from_json(manifest.to_json().encode()) == manifest


@pytest.mark.parametrize("filename", ["model.json", "lesions.onnx"])
def test_model_names_missing_file(model_directory, filename):
    (model_directory / filename).unlink()
    with assert_input_error("incomplete_model") as raised:
        Model(model_directory)
    assert filename in str(raised.value)


def test_model_rejects_damaged_onnx_file(model_directory):
    (model_directory / "lesions.onnx").write_bytes(b"not a network")
    with assert_input_error("corrupt_model"):
        Model(model_directory).network("lesions")
