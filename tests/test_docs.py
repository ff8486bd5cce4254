"""The manual's examples work as written."""

import re
import shlex
import shutil
from pathlib import Path

import openpyxl
import pytest
from file_helpers import extract_slab, make_slice_datasets, write_dicom_datasets, write_nifti_array

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PAGES_WITH_COMMANDS = [
    "README.md",
    *(f"docs/{name}.md" for name in ("results", "cohorts", "follow-up", "training", "viewer")),
]
#: Training and the node run for long and have their own tests, so only their options are parsed.
EXTRA_ARGUMENTS = {"train": ["--help"], "receive": ["--help"], "view": ["--screenshot", "view.png"]}


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


@pytest.fixture
def working_directory(phantom, tmp_path, monkeypatch):
    """The current directory, with every file that the examples name."""
    scan, other_scan = (extract_slab(phantom.scan, start, None, 2) for start in (0, 1))
    scan_path = write_nifti_array(tmp_path / "scan.nii.gz", scan.hu, scan.grid.affine)
    write_nifti_array(tmp_path / "lesions.nii", phantom.lesions.array[:, :, ::2], scan.grid.affine)
    write_dicom_datasets(tmp_path / "dicom-series", make_slice_datasets(scan))
    write_dicom_datasets(tmp_path / "exported-scans/other", make_slice_datasets(other_scan))
    shutil.copy(scan_path, tmp_path / "exported-scans")
    workbook = openpyxl.Workbook()
    for row in (("id", "died"), ("case-0001", "yes"), ("case-0002", "no")):
        workbook.active.append(row)
    workbook.save(tmp_path / "outcomes.xlsx")
    (tmp_path / "readings.csv").write_text("id,reader,percent\ncase-0001,R1,20\n")
    (tmp_path / "cases.csv").write_text("image,lesions,fold,group\nscan.nii.gz,lesions.nii,0,a\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_WITH_COMMANDS)
def test_shell_examples_succeed(run_cli, result, working_directory, page):
    result.save(working_directory / "out")
    shutil.copytree(ROOT / "tests/samples/model-1", working_directory / "my-model")
    lines = "".join(extract_code_blocks(page, "sh")).splitlines()
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("pneumetry ")
    ]
    assert commands
    for command in commands:
        process = run_cli(*command, *EXTRA_ARGUMENTS.get(command[0], ()))
        assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_python_examples_succeed(working_directory, capsys):
    for code in extract_code_blocks("docs/python.md", "python"):
        exec(code, {})
    assert "(144, 112, 30)" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_exist(page):
    for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_architecture_page_names_existing_modules():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = re.findall(r"`([a-z_/]+\.py|[a-z_/]+/)`", text)
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / "src/pneumetry" / path).exists()] == []
