"""Reading the list of studies to retrieve."""

import pytest
from assertions import assert_input_error

from pneumetry.pacs.study_queries import read_study_queries


@pytest.mark.parametrize(
    ("text", "expected_code"),
    [
        ("patient_id\nSECRET*\n", "invalid_query_identifier"),
        ("accession_number\n1.23457E+11\n", "query_identifier_formatted_as_number"),
        ("patient_id,note\n,x\n", "missing_query_identifier"),
    ],
)
def test_read_study_queries_refuses_row_that_could_match_wrong_patients(
    tmp_path, text, expected_code
):
    (tmp_path / "list.csv").write_text(text)
    with assert_input_error(expected_code) as raised:
        read_study_queries(tmp_path / "list.csv")
    assert "Line 2 " in str(raised.value)
    assert "SECRET" not in str(raised.value)


def test_read_study_queries_requires_identifier_column(tmp_path):
    (tmp_path / "list.csv").write_text("name\nx\n")
    with assert_input_error("missing_key_column"):
        read_study_queries(tmp_path / "list.csv")
