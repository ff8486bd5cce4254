import itertools
import os
from pathlib import Path

import pytest
from assertions import assert_input_error
from file_helpers import run_with_simulated_crash
from result_helpers import read_files

from pneumetry.storage.atomic import write_atomically
from pneumetry.storage.directories import DirectoryFormat

NOTE_FORMAT = DirectoryFormat("note", "note.json", 1)


def write_note(directory, text):
    def write_files(staging_directory):
        (staging_directory / "a").write_text(text)
        (staging_directory / "b").write_text(text)
        (staging_directory / text).touch()
        return {"text": text}

    NOTE_FORMAT.write_directory(directory, write_files)


@pytest.mark.parametrize("old_text", [None, "old"])
def test_killed_write_directory_leaves_old_or_new_content(tmp_path, old_text):
    observed_texts = set()
    for operation_index in itertools.count():
        directory = tmp_path / str(operation_index) / "out"
        if old_text:
            write_note(directory, old_text)
        has_crashed = run_with_simulated_crash(operation_index, write_note, directory, "new")
        text = NOTE_FORMAT.read_index(directory)["text"] if old_text or directory.exists() else None
        if text:
            files = {name: data for name, data in read_files(directory).items() if name[0] != "."}
            assert files.keys() == {"a", "b", text, "note.json"}
            assert files["a"] == files["b"] == text.encode()
        observed_texts.add(text)
        write_note(directory, "next")
        assert read_files(directory.parent).keys() == {
            "out/a",
            "out/b",
            "out/next",
            "out/note.json",
        }
        if not has_crashed:
            break
    assert observed_texts == {old_text, "new"}


def test_write_directory_refuses_locked_file_before_any_change(tmp_path, monkeypatch):
    def replace_as_on_windows(source, target):
        if target == tmp_path / "old":
            raise PermissionError(13, "Access is denied")
        os.replace(source, target)

    write_note(tmp_path, "old")
    files = read_files(tmp_path)
    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    with assert_input_error("file_locked") as raised:
        write_note(tmp_path, "new")
    assert raised.match("has old open")
    assert read_files(tmp_path) == files


def test_failed_write_directory_keeps_old_content(tmp_path):
    write_note(tmp_path, "old")
    files = read_files(tmp_path)
    with pytest.raises(ZeroDivisionError):
        NOTE_FORMAT.write_directory(tmp_path, lambda path: (path / "a").write_text("new") / 0)
    assert read_files(tmp_path) == files


@pytest.mark.parametrize("is_durable", [False, True])
def test_write_atomically_replaces_file_only_on_success(tmp_path, is_durable):
    with write_atomically(tmp_path / "a", is_durable=is_durable) as temporary_path:
        temporary_path.write_text("old")
    with pytest.raises(OSError), write_atomically(tmp_path / "a") as temporary_path:
        temporary_path.write_text("new")
        raise OSError
    assert read_files(tmp_path) == {"a": b"old"}
