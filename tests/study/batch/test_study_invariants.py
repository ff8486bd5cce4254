"""A stateful test: no sequence of operations loses a case, correction, reading or column."""

import os
import shutil
from contextlib import ExitStack
from itertools import count
from unittest import mock

import pytest
from file_helpers import read_csv_rows, run_with_simulated_crash
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from study_helpers import make_small_scan, mark_lungs_consolidated, write_case_rows

import pneumetry
from pneumetry.storage.readings import ReaderAssessment, load_readings, save_reading

pytestmark = pytest.mark.slow

SOURCE_INDICES = st.integers(0, 1)
CASE_INDICES = st.integers(0, 9)
#: The modules that store or compare the version of pneumetry.
VERSIONED_MODULES = ("pipeline.runner", "pipeline.measurement", "study.batch.registry_updates")


class StudyStateMachine(RuleBasedStateMachine):
    """A study of two source directories, and a model of what it must contain.

    Each instance starts with a study in `root`, which it deletes on teardown. The first one saves
    that state to `snapshot_directory`, so that the others need not analyze its scans again.
    """

    def __init__(self, root, snapshot_directory):
        super().__init__()
        self.root = root
        self.study_directory = self.root / "study"
        self.source_directories = [self.root / "first", self.root / "second"]
        self.patches = ExitStack()
        self.counter = count(1)
        #: The hashes of the scans in each source directory.
        self.source_hashes = [set(), set()]
        self.hashes_by_case_id = {}
        self.corrected_ids = set()
        self.ids_with_reading = set()
        self.review_states = {}
        #: By case ID and column.
        self.added_cells = {}
        #: The rows that a spreadsheet holds while it has the table open.
        self.spreadsheet_rows = None

        for source_index in (0, 0, 1):
            self.add_scan(source_index)
        if snapshot_directory.exists():  # This also restores the modification times of the scans.
            shutil.copytree(snapshot_directory, root, dirs_exist_ok=True)
        self.run_and_check_batch(0)
        if not snapshot_directory.exists():
            shutil.copytree(root, snapshot_directory)

    def teardown(self):
        self.patches.close()
        shutil.rmtree(self.root)

    def get_case_id(self, case_index):
        case_ids = sorted(self.hashes_by_case_id)
        return case_ids[case_index % len(case_ids)]

    def read_table(self):
        return read_csv_rows(self.study_directory / "cases.csv")

    def run_batch(self, source_index):
        source = self.source_directories[source_index]
        return pneumetry.batch(source, self.study_directory, workers=0, method="threshold")

    @rule(source_index=SOURCE_INDICES)
    def add_scan(self, source_index):
        seed = next(self.counter)
        # Its name sorts before the earlier ones, so a case ID that depended on order would change.
        scan = make_small_scan(seed, self.source_directories[source_index] / f"{99 - seed}.nii")
        self.source_hashes[source_index].add(scan.sha256)

    @rule(source_index=SOURCE_INDICES)
    def run_and_check_batch(self, source_index):
        study = self.run_batch(source_index)
        hashes = {case.id: study.record(case.id).scan.sha256 for case in study.cases if case.ok}
        assert len(set(hashes.values())) == len(hashes)
        assert set(hashes.values()) >= self.source_hashes[source_index]
        assert hashes.items() >= self.hashes_by_case_id.items()
        assert [row["id"] for row in self.read_table()] == [case.id for case in study.cases]
        self.hashes_by_case_id = hashes

    @rule(source_index=SOURCE_INDICES, operation_index=st.integers(0, 30))
    def kill_batch(self, source_index, operation_index):
        run_with_simulated_crash(operation_index, self.run_batch, source_index)

    @rule(case_index=CASE_INDICES)
    def correct_case(self, case_index):
        # A correction requires the scan, and only a batch updates the path of a moved scan.
        self.run_and_check_batch(0)
        self.run_and_check_batch(1)
        case_id = self.get_case_id(case_index)
        mark_lungs_consolidated(self.study_directory / case_id)
        self.corrected_ids.add(case_id)

    @rule(case_index=CASE_INDICES)
    def add_reading(self, case_index):
        case_id = self.get_case_id(case_index)
        save_reading(self.study_directory / case_id, ReaderAssessment("R1", 20))
        self.ids_with_reading.add(case_id)

    @rule(case_index=CASE_INDICES, state=st.sampled_from(["accepted", "excluded", "unchecked"]))
    def set_review_state(self, case_index, state):
        case_id = self.get_case_id(case_index)
        pneumetry.load_study(self.study_directory).review(case_id, state)
        self.review_states[case_id] = state

    @precondition(lambda self: self.spreadsheet_rows is None)
    @rule()
    def open_spreadsheet(self):
        self.spreadsheet_rows = self.read_table()

    @rule()
    def add_column(self):
        column = f"column {next(self.counter)}"
        rows = self.spreadsheet_rows or self.read_table()
        for row in rows:
            row[column] = self.added_cells[row["id"], column] = f"{column} of {row['id']}"
        write_case_rows(self.study_directory, rows)
        self.spreadsheet_rows = None

    @rule(source_index=SOURCE_INDICES)
    def move_source(self, source_index):
        target = self.root / f"moved {next(self.counter)}"
        self.source_directories[source_index] = self.source_directories[source_index].rename(target)

    @rule(source_index=SOURCE_INDICES)
    def update_modification_times(self, source_index):
        for path in self.source_directories[source_index].iterdir():
            time_ns = next(self.counter)
            os.utime(path, ns=(time_ns, time_ns))

    @rule()
    def install_new_release(self):
        version = f"9.{next(self.counter)}.0"
        for module in VERSIONED_MODULES:
            self.patches.enter_context(mock.patch(f"pneumetry.{module}.__version__", version))

    @invariant()
    def check_study_matches_model(self):
        study = pneumetry.load_study(self.study_directory)
        rows = {row["id"]: row for row in study.rows}
        for case_id, sha256 in self.hashes_by_case_id.items():
            row = rows[case_id]
            is_corrected = case_id in self.corrected_ids
            expected_reading_count = 1 if case_id in self.ids_with_reading else 0
            assert (row["status"], study.record(case_id).scan.sha256) == ("ok", sha256)
            assert row["edited"] == is_corrected
            assert (row["lesion_percent"] == 100) == is_corrected
            assert len(load_readings(self.study_directory / case_id)) == expected_reading_count
            assert row["review"] == self.review_states.get(case_id, "unchecked")
        for (case_id, column), cell in self.added_cells.items():
            assert rows[case_id][column] == cell


def build_placeholder_export_jobs(_result, directory, **_options):
    """Write empty files instead of the report and the slice table, which take half of the time."""
    return [(directory / filename).touch for filename in ("report.html", "slices.csv")]


def test_study_loses_nothing_in_any_sequence_of_operations(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "pneumetry.storage.result_saving.build_export_jobs", build_placeholder_export_jobs
    )
    example_count = int(os.environ.get("PNEUMETRY_STUDY_ROUNDS", 5))
    run_state_machine_as_test(
        lambda: StudyStateMachine(tmp_path / "root", tmp_path / "snapshot"),
        settings=settings(max_examples=example_count, stateful_step_count=16),
    )
