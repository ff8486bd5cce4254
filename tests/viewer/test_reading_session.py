"""A complete reader study in a separate process, with the mouse and keyboard of an X server."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from pneumetry.storage.readings import get_unedited_mask_hashes, load_readings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("Xvfb") and shutil.which("xdotool")),
        reason="Xvfb or xdotool is not installed",
    ),
]

VIEWER_SCRIPT_PATH = Path(__file__).with_name("observed_viewer.py")
#: By case: the percent to type, and the severity button to click.
ESTIMATES = {"d": ("12,5", "Severe:"), "a": ("20", "Mild:"), "b": ("15", "Mild:"), "c": ("0", None)}
TIMEOUT_S = 30
POLL_INTERVAL_S = 0.03


@pytest.fixture
def x11_environment():
    """The environment variables of a client of a private X server."""
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1366x768x24", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        display_number = server.stdout.readline().strip()
        yield {**os.environ, "DISPLAY": f":{display_number}", "QT_QPA_PLATFORM": "xcb"}
        server.terminate()


def poll_until(condition):
    """Return the first true value of `condition()`, which depends on another process."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(POLL_INTERVAL_S)
    return value


class SimulatedReader:
    """Operates `observed_viewer.py` through xdotool, as the reader R1."""

    def __init__(self, study_directory, environment):
        self.study_directory = study_directory
        self.environment = environment
        self.screen_path = study_directory.with_name("screen.json")
        self.estimated_cases = []
        self.rated_cases = []

    def read_screen(self, key):
        return self.screen_path.exists() and json.loads(self.screen_path.read_text()).get(key)

    def run_xdotool(self, *arguments):
        subprocess.run(["xdotool", *map(str, arguments)], env=self.environment, check=True)

    def click_control(self, name):
        position = poll_until(lambda: self.read_screen(name))
        self.run_xdotool("mousemove", *position, "click", 1, "sleep", 0.1)

    @contextmanager
    def start_reading(self):
        """Start the viewer and a reading in it. Kill the viewer at the end of the block."""
        self.screen_path.unlink(missing_ok=True)
        command = [sys.executable, VIEWER_SCRIPT_PATH]
        working_directory = self.study_directory.parent
        with subprocess.Popen(command, env=self.environment, cwd=working_directory) as process:
            try:
                self.click_control("Look")
                self.run_xdotool("key", "alt+r", "sleep", 0.2, "key", "Return")
                poll_until(lambda: self.read_screen("OK"))
                self.click_control("field")
                self.run_xdotool("type", "R1")
                self.click_control("OK")
                yield process
            finally:
                process.kill()

    def wait_for_new_case(self, visited_cases):
        """Append the next open case that is not in `visited_cases`, and return its name."""

        def get_new_case():
            case = self.read_screen("case")
            return None if case in visited_cases else case

        visited_cases.append(poll_until(get_new_case))
        return visited_cases[-1]

    def estimate_case(self):
        poll_until(lambda: self.read_screen("Mild:"))
        case = self.wait_for_new_case(self.estimated_cases)
        percent, severity_button = ESTIMATES[case]
        assert not self.read_screen("5")
        self.click_control("field")
        self.run_xdotool("type", percent)
        if severity_button:
            self.click_control(severity_button)
        self.click_control("Confirm,")
        poll_until(lambda: load_readings(self.study_directory / case))

    def submit_ratings(self):
        case = self.wait_for_new_case(self.rated_cases)
        self.run_xdotool("key", "5", "4", "ctrl+3")
        poll_until(lambda: load_readings(self.study_directory / case)[0].rating)
        self.run_xdotool("key", "n")


def test_reading_resumes_after_crash_and_feeds_agreement(run_cli, study_directory, x11_environment):
    reader = SimulatedReader(study_directory, x11_environment)
    with reader.start_reading():
        reader.estimate_case()
        reader.estimate_case()
    with reader.start_reading() as process:
        reader.estimate_case()
        reader.estimate_case()
        first_case = reader.estimated_cases[0]
        poll_until(lambda: reader.read_screen("case") == first_case and reader.read_screen("5"))
        for _ in ESTIMATES:
            reader.submit_ratings()
        reader.run_xdotool("key", "ctrl+q")
        assert process.wait(20) == 0

    assert reader.rated_cases == reader.estimated_cases
    assert load_readings(study_directory / "c")[0].severity == "none"
    [reading] = load_readings(study_directory / "d")
    assert (reading.reader, reading.percent, reading.severity) == ("R1", 12.5, "severe")
    first_slice = max(reading.slice_ratings)
    assert reading.slice_ratings == {first_slice: 5, first_slice - 1: 4}
    assert reading.rating == 3
    assert reading.masks == get_unedited_mask_hashes(study_directory / "d")
    assert run_cli("agreement", study_directory).returncode == 0
    agreement = json.loads((study_directory / "agreement.json").read_text())
    assert agreement["severity"]["labels"] == ["none", "mild", "severe"]
    assert (agreement["percent"]["n"], agreement["slice_rating"]["n"]) == (4, 8)
