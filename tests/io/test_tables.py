"""Tests of parsing the dates in table cells."""

from datetime import datetime

import pytest

from pneumetry.io.tables import DATE_ORDERS, parse_date_candidates


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2021-03-04", "2021-03-04"),
        ("20210304", "2021-03-04"),
        ("2021年3月4日", "2021-03-04"),
        ("04-Mar-21", "2021-03-04"),
        ("Thurs., March 4th, 2021", "2021-03-04"),
        ("4 Febr. 2021", "2021-02-04"),
        ("Sept 2021", "2021-09-01"),
        ("4 Mar 69", "1969-03-04"),
        ("2021-03-04T13:05:09.250+01:00", "2021-03-04 13:05:09"),
        ("2021-03-04 1:05 p.m.", "2021-03-04 13:05"),
        ("2021-03-04 12:05 AM", "2021-03-04 00:05"),
        ("2021-03-04 13:05 PM", "2021-03-04 13:05"),
    ],
)
def test_parse_date_candidates_returns_unambiguous_date_for_every_order(cell, expected):
    expected_date = datetime.fromisoformat(expected)
    assert parse_date_candidates(cell) == dict.fromkeys(DATE_ORDERS, expected_date)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("03/04/2021", {"dmy": datetime(2021, 4, 3), "mdy": datetime(2021, 3, 4)}),
        ("03/25/2021", {"mdy": datetime(2021, 3, 25)}),
        ("25.03.21", {"ymd": datetime(2025, 3, 21), "dmy": datetime(2021, 3, 25)}),
    ],
)
def test_parse_date_candidates_returns_only_valid_orders(cell, expected):
    assert parse_date_candidates(cell) == expected


@pytest.mark.parametrize(
    "cell", ["", "3", "2021", "March", "14.04.", "day 3", "T2", "31.02.2021", "2021-03-04 25:00"]
)
def test_parse_date_candidates_rejects_partial_or_invalid_date(cell):
    assert parse_date_candidates(cell) == {}
