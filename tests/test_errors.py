import ast
import pickle
from pathlib import Path

import pytest

import pneumetry
from pneumetry import errors


def test_every_input_error_in_source_has_code():
    locations = [
        f"{path}:{node.lineno}"
        for path in Path(pneumetry.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "InputError"
        if "code" not in {keyword.arg for keyword in node.keywords}
    ]
    assert locations == []


@pytest.mark.parametrize(
    "error",
    [
        errors.InputError("The window is empty.", code="invalid_window"),
        errors.DifferentPatientsError("The IDs differ."),
        errors.ResultModifiedError(),
    ],
)
def test_input_error_survives_pickling(error):
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), restored.code, str(restored)) == (type(error), error.code, str(error))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Use `method='twin'`.", "Use --method twin."),
        ("Add `same_patient=True`.", "Add --same-patient."),
        ("Give `window=(-1350, 150)`.", "Give --window -1350 150."),
        ("Raise `time_limit_s=`.", "Raise --time-limit."),
    ],
)
def test_replace_keywords_with_flags_formats_option(message, expected):
    assert errors.replace_keywords_with_flags(message) == expected


def test_format_error_message_hides_text_of_unexpected_error():
    message = errors.format_error_message(KeyError("/data/Secret/scan.dcm"))
    assert "KeyError" in message
    assert "Secret" not in message
