from datetime import date

import pytest
from assertions import assert_input_error
from hypothesis import given
from hypothesis import strategies as st

from pneumetry import InputError
from pneumetry.study.timepoints import order_timepoints

DATE_FORMATS = [
    "%d.%m.%Y",
    "%m/%d/%Y",
    "%d/%m/%y",
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y%m%d",
    "%d-%b-%y",
    "%B %d, %Y",
    "%d.%m.%Y 08:30",
]


@given(
    st.lists(st.dates(date(1995, 1, 1), date(2035, 1, 1)), min_size=2, max_size=4, unique=True),
    st.sampled_from(DATE_FORMATS),
)
def test_order_timepoints_sorts_dates_unless_ambiguous(dates, date_format):
    labels = [scan_date.strftime(date_format) for scan_date in dates]
    try:
        days_by_label = order_timepoints({"p": labels})["p"].days_by_label
    except InputError as error:
        assert error.code == "ambiguous_date_format"
        assert all(scan_date.day <= 12 for scan_date in dates)
        return
    assert list(days_by_label) == [scan_date.strftime(date_format) for scan_date in sorted(dates)]
    assert list(days_by_label.values())[-1] in (None, (max(dates) - min(dates)).days)


@pytest.mark.parametrize(
    ("ordered_labels", "expected_last_day"),
    [
        (["25.03.2021", "14.04.2021"], 20),
        (["3/25/2021 1:00 PM", "4/14/2021 9:00 AM"], 20),
        (["2021-03-25 9:00", "2021-03-25T13:00:00"], 0),
        (["Dec 2020", "Mar 2021"], 90),
        (["day -2", "Day 3", "d10", "week 2", "3 months"], 93.3),
        (["baseline", "day 7"], 7),
        (["T1", "T2", "T10"], None),
        (["-1", "2,5", "10"], None),
        (["pre", "post"], None),
        (["Baseline", "follow-up 1", "follow-up 2"], None),
        (["admission", "worst", "discharge"], None),
    ],
)
def test_order_timepoints_sorts_labels_and_counts_days(ordered_labels, expected_last_day):
    days_by_label = order_timepoints({"p": ordered_labels[::-1]})["p"].days_by_label
    assert list(days_by_label) == ordered_labels
    assert days_by_label[ordered_labels[-1]] == expected_last_day


@pytest.mark.parametrize(
    ("unambiguous_date", "expected_labels"),
    [("25/03/2021", ["04/03/2021", "03/04/2021"]), ("03/25/2021", ["03/04/2021", "04/03/2021"])],
)
def test_order_timepoints_infers_date_format_from_other_patient(unambiguous_date, expected_labels):
    orders = order_timepoints({"p": ["03/04/2021", "04/03/2021"], "q": [unambiguous_date]})
    assert list(orders["p"].days_by_label) == expected_labels


@pytest.mark.parametrize(
    ("labels_by_patient", "expected_code"),
    [
        ({"p": ["03/04/2021", "04/03/2021"]}, "ambiguous_date_format"),
        ({"p": ["25/03/2021", "04/14/2021"]}, "mixed_date_formats"),
        ({"p": ["14.04.", "25.03."]}, "mixed_timepoint_formats"),
        ({"p": ["14.04", "25.03"]}, "mixed_timepoint_formats"),
        ({"p": ["2021-04-14", "day 3"]}, "mixed_timepoint_formats"),
        ({"p": ["2021-04-14", "31.02.2021"]}, "mixed_timepoint_formats"),
        ({"p": ["ward", "home"], "q": ["home", "ward"]}, "conflicting_timepoint_orders"),
    ],
)
def test_order_timepoints_rejects_ambiguous_order(labels_by_patient, expected_code):
    with assert_input_error(expected_code):
        order_timepoints(labels_by_patient)
