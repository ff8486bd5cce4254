"""Received objects and series states on disk."""

import shutil
from pathlib import Path

from pacs_helpers import make_chest_series, send_datasets

from pneumetry.pacs.series_storage import SeriesState, get_series_directory

SAMPLES_DIRECTORY = Path(__file__).parents[1] / "samples"


def test_store_refuses_objects_while_disk_is_full(harness, phantom, tmp_path, monkeypatch):
    datasets = make_chest_series(phantom)
    full_disk_usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    with harness.run_listener() as port:
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda _: full_disk_usage)
            assert send_datasets(port, datasets) == [0xA700] * 4
        assert harness.received_files == []
        assert harness.count_messages("disk is full") == 1
        assert send_datasets(port, datasets) == [0] * 4


def test_series_directory_is_same_as_in_earlier_releases():
    directory = get_series_directory(Path("root"), "Zoë", "2.25.1", "2.25.1.1")
    assert directory == Path("root/26ca00e16d8df457a2ad/d94d268904f0dc1c3199")


def test_series_state_reads_format_1():
    state = SeriesState.from_directory(SAMPLES_DIRECTORY / "received-1")
    assert (state.case, len(state.stamp), len(state.queued_scan)) == ("case-0001", 20, 20)
