"""The receiving node, from C-STORE through analysis to the archive."""

import re
import shutil
import signal
import subprocess

import pytest
from assertions import assert_input_error
from file_helpers import (
    IDENTIFYING_VALUES,
    extract_slab,
    make_slice_datasets,
    read_csv_rows,
    start_cli_process,
    write_dicom_datasets,
)
from pacs_helpers import (
    EXPORTED_OBJECT_COUNT,
    LOOPBACK_HOST,
    list_modalities,
    make_chest_series,
    require_programs,
    send_datasets,
    wait_until,
)

from pneumetry import load_result
from pneumetry.pacs.analysis_worker import SeriesOutcome
from pneumetry.pacs.series_storage import is_series_state_current


@pytest.mark.slow
def test_node_sends_each_result_once_despite_restarts_and_refusals(harness, archive, phantom):
    datasets = make_chest_series(phantom)
    with harness.run_listener() as port:
        assert send_datasets(port, datasets[:3]) == [0] * 3
        assert len(harness.received_files) == 3
    with harness.run_node(archive.peer):  # The node has restarted, and the archive is down.
        wait_until(lambda: harness.count_messages("does not respond"))

    archive.get_failure_status = lambda dataset: 0xA700 if dataset.Modality == "SR" else None
    with archive.run_server(), harness.run_node(archive.peer):
        wait_until(lambda: harness.count_messages("status A700"))
        archive.get_failure_status = lambda _: None
        wait_until(lambda: harness.count_messages("sent to ARCHIVE"))
        assert list_modalities(archive.received_datasets) == ["DOC", "SEG", "SR"]
        assert harness.analysis_count == 1

    # The same images again, a late one, and the node's own objects, which an archive may forward.
    with harness.run_listener() as port:
        for dataset in archive.received_datasets:
            dataset.file_meta = datasets[0].file_meta
        assert set(send_datasets(port, datasets + archive.received_datasets)) == {0}
    with archive.run_server(), harness.run_node(archive.peer):
        wait_until(lambda: harness.count_messages("sent to ARCHIVE") == 2)
        wait_until(lambda: harness.count_messages("Skipped") == 4)
    assert list_modalities(archive.received_datasets) == ["DOC", "DOC", "SEG", "SEG", "SR", "SR"]
    instance_uids = [dataset.SOPInstanceUID for dataset in archive.received_datasets]
    assert len(set(instance_uids)) == len(instance_uids)
    [row] = read_csv_rows(harness.study_directory / "cases.csv")
    assert load_result(harness.study_directory / row["id"]).image.grid.shape[2] == 4

    with harness.run_listener() as port:
        send_datasets(port, datasets)
    assert all(is_series_state_current(path.parent) for path in harness.received_files)
    assert not any((harness.study_directory / "private/outbox").iterdir())


def test_node_stores_but_skips_series_other_than_chest_ct(harness, phantom, tmp_path):
    abdomen = make_slice_datasets(
        extract_slab(phantom.scan, 8, 16), 4, SeriesDescription="", BodyPartExamined="ABDOMEN"
    )
    localizer = make_chest_series(phantom, 2, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    path_tags = dict.fromkeys(("PatientID", "StudyInstanceUID", "SeriesInstanceUID"), "../../x")
    single_slice = make_chest_series(phantom, 3, **path_tags)[0]
    with harness.run_listener() as port:
        assert set(send_datasets(port, [*abdomen, *localizer, single_slice])) == {0}
    with harness.run_node():
        wait_until(lambda: harness.count_messages("Skipped") == 3)
    for reason in ("another part of the body", "localizer", "under 3 slices"):
        assert harness.count_messages(reason) == 1
    assert sorted(tmp_path.rglob("*.dcm")) == sorted(harness.received_files)
    assert len(harness.received_files) == 13
    assert not any(harness.study_directory.glob("case-*"))


def test_node_retries_transient_failure(harness, phantom):
    outcomes = [SeriesOutcome("Out of memory.", is_retryable=True), SeriesOutcome("Done.")]
    with harness.run_node(analyze_series=lambda *_: outcomes.pop(0)) as port:
        send_datasets(port, make_chest_series(phantom)[:1])
        [path] = harness.received_files
        wait_until(lambda: is_series_state_current(path.parent))
    assert not outcomes


def test_node_refuses_study_of_running_node(harness):
    with (
        harness.run_listener(),
        assert_input_error("directory_locked"),
        harness.run_listener(),
    ):
        pass


@pytest.mark.slow
@require_programs("storescu", "echoscu")
def test_receive_command_resumes_after_kill(archive, phantom, tmp_path):
    source = write_dicom_datasets(tmp_path / "in", make_chest_series(phantom))
    command = ["receive", "-o", tmp_path / "study", "--port=0", f"--allow=CT@{LOOPBACK_HOST}"]
    command += [f"--send=ARCHIVE@{LOOPBACK_HOST}:{archive.port}"]

    def run_dcmtk(program_name, port, *arguments):
        # pynetdicom installs programs with the same names.
        if not (program := shutil.which(program_name, path="/usr/bin")):
            pytest.skip("DCMTK is not installed")
        subprocess.run([program, "-aet", "CT", LOOPBACK_HOST, port, *arguments], check=True)

    with archive.run_server():
        with start_cli_process(*command, "--quiet-seconds=600") as first_process:
            try:
                port = re.search(r"Listening.* port (\d+)", first_process.stderr.readline())[1]
                run_dcmtk("echoscu", port)
                run_dcmtk("storescu", port, "+sd", source)
            finally:
                first_process.kill()
        with start_cli_process(*command, "--quiet-seconds=0") as second_process:
            try:
                wait_until(lambda: len(archive.received_datasets) == EXPORTED_OBJECT_COUNT)
            finally:
                second_process.send_signal(signal.SIGTERM)
            log = second_process.stderr.read()
    assert second_process.returncode == 0
    assert "case-0001: measured, from 4 images" in log
    assert not any(value in log for value in (*IDENTIFYING_VALUES, str(tmp_path)))
