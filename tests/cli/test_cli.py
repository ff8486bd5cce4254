import gzip
import json
import shutil
import subprocess
import sys

import pytest
import typer.main
from file_helpers import IDENTIFYING_VALUES, PATIENT_ID, make_slice_datasets, write_dicom_datasets

from pneumetry.cli.main import app


@pytest.fixture(scope="module")
def dicom_directory(phantom, tmp_path_factory):
    """A series and a scout image, in a directory whose name must not leak."""
    directory = tmp_path_factory.mktemp("Secret")
    scout = make_slice_datasets(phantom.scan, 2, SeriesDescription="Scout Secret")[:1]
    write_dicom_datasets(directory / "scout", scout)
    return write_dicom_datasets(directory, make_slice_datasets(phantom.scan))


def collect_flags(command, name=""):
    """Return the flags of each subcommand of `command`, by its name."""
    if not hasattr(command, "commands"):
        return {name: {flag for parameter in command.params for flag in parameter.opts}}
    return {
        full_name: flags
        for child_name, child in command.commands.items()
        for full_name, flags in collect_flags(child, f"{name} {child_name}".strip()).items()
    }


def test_every_command_accepts_verbose():
    flags = collect_flags(typer.main.get_command(app))
    assert "train lobes" in flags
    assert [name for name in flags if "--verbose" not in flags[name]] == []


@pytest.mark.parametrize("name", ["analyze", "batch", "evaluate", "receive"])
def test_pipeline_command_accepts_every_pipeline_option(name):
    expected = """--method --model --lung-model --lobe-model --preset --rule --repair-lungs
        --repair-radius --significant-consolidation"""
    assert set(expected.split()) <= collect_flags(typer.main.get_command(app))[name]


def test_demo_prints_involvement_and_progress(run_cli, tmp_path):
    process = run_cli("demo", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    stored = json.loads((tmp_path / "pneumetry-demo/result.json").read_text())
    assert f"{stored['measurements']['both']['lesion_percent']:.1f}" in process.stdout
    assert "not a medical device" in process.stdout
    assert "Finding the lungs" in process.stderr


def test_analyze_writes_identifiers_only_to_private_directory(run_cli, dicom_directory, tmp_path):
    process = run_cli("analyze", dicom_directory, "-o", "out", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    texts = [process.stdout, process.stderr]
    for path in (tmp_path / "out").glob("*.*"):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        texts.append(content.decode("latin-1"))
    assert [value for value in IDENTIFYING_VALUES for text in texts if value in text] == []
    source = json.loads((tmp_path / "out/private/source.json").read_text())
    assert (source["path"], source["patient_id"]) == (str(dicom_directory), PATIENT_ID)


@pytest.mark.slow
def test_analyze_with_identify_prints_escaped_patient_name(run_cli, phantom, tmp_path):
    tags = {"SpecificCharacterSet": "ISO_IR 192", "PatientName": "Müller^<script>"}
    write_dicom_datasets(tmp_path / "in", make_slice_datasets(phantom.scan, **tags))
    assert run_cli("analyze", tmp_path / "in", "-o", tmp_path / "out", "--identify").returncode == 0
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert all(text in page for text in ("Müller &lt;script&gt;", PATIENT_ID, "2020-03-17"))
    assert PATIENT_ID not in (tmp_path / "out/result.json").read_text()


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["Secret.nii", "-o", "out"], "not found"),
        ([".", "-o", "out"], "No CT images"),
        (["Secret.nii", "-o", "."], "1 file that pneumetry did not write (.txt)"),
        (["Secret.nii", "-o", "Secret.txt"], "is a file"),
        (["Secret.nii"], "--output"),
    ],
)
def test_refused_command_exits_with_2_and_writes_nothing(
    run_cli, tmp_path, arguments, expected_text
):
    (tmp_path / "Secret.txt").touch()
    process = run_cli("analyze", *arguments, cwd=tmp_path)
    assert process.returncode == 2
    assert expected_text in process.stderr
    assert "Traceback" not in process.stderr
    assert "Secret" not in process.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["Secret.txt"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_analyze_opens_no_socket_and_writes_nothing_to_home_directory(
    run_cli, dicom_directory, tmp_path, monkeypatch
):
    # ONNX Runtime sends no telemetry when it detects CI, which would hide a fault here.
    for name in ("CI", "GITHUB_ACTIONS", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    strace = ["strace", "-f", "-qq", "--trace=%network", "--signal=none", "-o", tmp_path / "calls"]
    process = run_cli("analyze", dicom_directory, "-o", tmp_path / "out", prefix=strace)
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "calls").read_text() == ""
    assert list((tmp_path / "home").iterdir()) == []


def test_analyze_imports_no_slow_library(dicom_directory, tmp_path):
    code = (
        "import sys, pneumetry; pneumetry.analyze(sys.argv[1]).save(sys.argv[2]);"
        "print({'torch', 'matplotlib', 'scipy.ndimage', 'pydantic'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, dicom_directory, tmp_path]
    assert subprocess.check_output(command, text=True) == "set()\n"
