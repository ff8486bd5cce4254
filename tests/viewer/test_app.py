"""Tests of `pneumetry view --screenshot`."""

import cv2
import pytest
from viewer_helpers import is_consolidation_color

pytestmark = pytest.mark.slow


def test_screenshot_names_patient_only_with_identify(
    run_cli, study_directory, tmp_path, monkeypatch
):
    monkeypatch.delenv("DISPLAY", raising=False)

    def take_screenshot(*options):
        path = tmp_path / "window.png"
        process = run_cli("view", study_directory / "d", "--screenshot", path, *options)
        assert (process.returncode, process.stderr) == (0, "")
        return cv2.imread(path).astype(int)

    anonymous_pixels = take_screenshot()
    assert is_consolidation_color(anonymous_pixels).sum() > 1000
    assert (take_screenshot("--identify") != anonymous_pixels).any()


def test_screenshot_of_invalid_input_fails_without_output(run_cli, tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    assert run_cli("view", tmp_path, "--screenshot", tmp_path / "window.png").returncode == 2
    assert not (tmp_path / "window.png").exists()
