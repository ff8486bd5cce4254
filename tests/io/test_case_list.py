"""Tests of reading the case list."""

import pytest
from assertions import assert_input_error
from file_helpers import write_and_read_case_list

from pneumetry.io.case_list import read_case_list

CASE_LIST = "id,image,lesions,fold,Note\na,scans/a.nii,none,1,x y\nb,b.nii,b_mask.nii,2,\n"
CASE_LIST_VARIANTS = {
    "comma": CASE_LIST,
    "semicolon": CASE_LIST.replace(",", ";"),
    "tab": CASE_LIST.replace(",", "\t"),
    "BOM and CRLF": "\ufeff" + CASE_LIST.replace("\n", "\r\n"),
    "letter case": CASE_LIST.replace("id,image,lesions", "ID,Image,LESIONS").replace(
        "none", "None"
    ),
    "blank rows": CASE_LIST.replace("\n", "\n\n,,,,\n"),
    "title line": "Our cases; 2020, spring\n\n" + CASE_LIST,
    "delimiter line": "sep=;\n" + CASE_LIST.replace(",", ";"),
    "padded cells": CASE_LIST.replace(",", " , "),
    "empty columns": CASE_LIST.replace("\n", ",,\n"),
    "backslash and decimal": CASE_LIST.replace("scans/", "scans\\").replace(",1,", ",1.0,"),
}


@pytest.mark.parametrize("variant", CASE_LIST_VARIANTS)
def test_read_case_list_accepts_csv_variant(tmp_path, variant):
    first, second = write_and_read_case_list(tmp_path, CASE_LIST_VARIANTS[variant])
    assert (first.id, first.image, first.fold) == ("a", tmp_path / "scans/a.nii", "1")
    assert (first.lesions, first.is_lesion_free) == (None, True)
    assert (second.lesions, second.is_lesion_free) == (tmp_path / "b_mask.nii", False)
    assert dict(first.extra_columns)["Note"] == "x y"


@pytest.mark.parametrize(
    ("text", "expected_code", "expected_text"),
    [
        ("scan,mask\na,b\n", "missing_key_column", "`image`"),
        ("image\n", "empty_case_list", "case list"),
        ("image,Image\na,b\n", "duplicate_column", "'image'"),
        ("id,image\na,1\nA,2\n", "duplicate_case_id", "'a'"),
        ("id,image\na,\n", "missing_case_image", "Line 2 "),
        ("id,image\na,b,c\n", "too_many_cells", "Line 2 "),
        ('id,image,note\na,a.nii,"open\nb,b.nii,x\n', "invalid_csv", "quotes"),
    ],
)
def test_read_case_list_rejects_invalid_table(tmp_path, text, expected_code, expected_text):
    with assert_input_error(expected_code) as raised:
        write_and_read_case_list(tmp_path, text)
    assert expected_text in str(raised.value)


def test_read_case_list_rejects_non_utf8_text(tmp_path):
    path = tmp_path / "cases.csv"
    path.write_text("image\nü.nii\n", encoding="cp1252")
    with assert_input_error("table_not_utf8"):
        read_case_list(path)


def test_read_case_list_generates_ids_without_file_names(tmp_path):
    cases = write_and_read_case_list(tmp_path, "image\nSecret.nii\nb.nii\n")
    assert [case.id for case in cases] == ["case-0001", "case-0002"]


def test_annotate_errors_adds_location_and_keeps_code(tmp_path):
    case, _ = write_and_read_case_list(tmp_path, CASE_LIST)
    with assert_input_error("unreadable_table") as raised, case.annotate_errors():
        read_case_list(tmp_path / "missing.csv")
    assert str(raised.value).startswith("Case a (line 2): ")
