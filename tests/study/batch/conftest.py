"""Fixtures that write the inputs of a batch, and run it on the study `tmp_path / "study"`."""

import os
import re
from dataclasses import dataclass
from functools import partial

import pytest
from file_helpers import make_slice_datasets, write_dicom_datasets
from study_helpers import make_small_scan
from worker_helpers import run_task_with_fault

import pneumetry
from pneumetry.io.case_list import read_case_list
from pneumetry.pipeline.configuration import Pipeline, PipelineOptions
from pneumetry.storage.studies import create_study
from pneumetry.study.batch.case_runner import BatchSettings
from pneumetry.study.batch.jobs import create_jobs_from_case_list
from pneumetry.study.batch.runner import BatchRun

if os.name == "nt":  # These use signals and FIFOs that Windows lacks.
    collect_ignore = ["test_cluster.py", "test_worker_process.py", "test_workers.py"]


@dataclass
class BatchReport:
    """The rows of a study by case ID, and the progress messages of the batch that wrote them."""

    rows: dict[str, dict]
    messages: list[str]

    @property
    def analyzed_ids(self):
        matches = (re.match(r"\[.*? left\] (\S+):", message) for message in self.messages)
        return [match[1] for match in matches if match]

    def get_column(self, column):
        return [row[column] for row in self.rows.values()]


@pytest.fixture
def write_case_list(tmp_path):
    """Return a function that writes a case list beside the scans a.nii, b.nii and c.nii."""
    for seed, stem in enumerate("abc"):
        make_small_scan(seed, tmp_path / f"{stem}.nii")

    def write_rows(*rows, header="id,image", filename="cases.csv"):
        (tmp_path / filename).write_text("\n".join([header, *rows]), "utf-8")
        return tmp_path / filename

    return write_rows


@pytest.fixture
def write_dicom_visit():
    """Return a function that writes `make_small_scan(seed)` as a DICOM study of its own."""

    def write_visit(directory, seed, study_date, **tags):
        study_uid = f"2.25.{seed + 1}"
        uids = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": f"{study_uid}.1"}
        datasets = make_slice_datasets(make_small_scan(seed), StudyDate=study_date, **uids | tags)
        return write_dicom_datasets(directory, datasets)

    return write_visit


@pytest.fixture
def run_batch(tmp_path):
    """Return a function that runs a batch, by default in this process, and returns its report."""

    def run_source(source, **options):
        messages = []
        defaults = {
            "workers": 0,
            "method": "threshold",
            "compare": False,
            "progress": messages.append,
        }
        study = pneumetry.batch(source, tmp_path / "study", **defaults | options)
        return BatchReport({row["id"]: row for row in study}, messages)

    return run_source


@pytest.fixture
def batch_settings(tmp_path):
    pipeline = Pipeline(PipelineOptions(method="threshold"))
    return BatchSettings.from_pipeline(tmp_path / "study", pipeline, False, frozenset())


@pytest.fixture
def run_batch_with_fault(write_case_list, batch_settings):
    """Return a function that runs cases a, b and c on a pool, with a fault injected into one."""

    def run_cases(run_tasks, case_id, inject_fault):
        def run_faulty_tasks(function, tasks):
            return run_tasks(partial(run_task_with_fault, case_id, inject_fault, function), tasks)

        case_list = write_case_list("a,a.nii", "b,b.nii", "c,c.nii")
        cases = read_case_list(case_list)
        jobs = create_jobs_from_case_list(cases, None, use_supplied_lesions=False)
        create_study(batch_settings.study_directory)
        messages = []
        batch_run = BatchRun(str(case_list), batch_settings, run_faulty_tasks, messages.append)
        return BatchReport({row["id"]: row for row in batch_run.run_jobs(jobs).study}, messages)

    return run_cases
