import json
import shutil
from pathlib import Path

from assertions import assert_input_error

from pneumetry import Model
from pneumetry.segmentation.model import BUNDLED_WEIGHTS_DIRECTORY

FORMAT_1_MODEL_DIRECTORY = Path(__file__).parents[1] / "samples/model-1"


def test_bundled_weights_total_under_50_mb():
    assert sum(path.stat().st_size for path in BUNDLED_WEIGHTS_DIRECTORY.rglob("*.*")) < 50e6


def test_model_rejects_newer_format_version(tmp_path):
    shutil.copytree(FORMAT_1_MODEL_DIRECTORY, tmp_path, dirs_exist_ok=True)
    manifest = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with assert_input_error("unsupported_format_version"):
        Model(tmp_path)


def test_twin_model_without_level_hu_does_not_normalize_density(phantom, tmp_path):
    shutil.copytree(BUNDLED_WEIGHTS_DIRECTORY / "twin", tmp_path, dirs_exist_ok=True)
    manifest = json.loads((tmp_path / "model.json").read_text())
    for stored_spec in manifest["networks"].values():
        del stored_spec["level_hu"]
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    spec = Model(tmp_path).generator("heal").spec
    assert spec.build_coronal_volume(phantom.scan, phantom.lungs).gain == 1
