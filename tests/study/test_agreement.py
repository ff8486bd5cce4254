"""`pneumetry agreement`. All readings here are synthetic."""

import json

import numpy as np
import pytest
from assertions import assert_input_error
from pytest import approx
from scipy import stats
from study_helpers import create_synthetic_study

from pneumetry.editing import brush_tools
from pneumetry.editing.document import ResultDocument
from pneumetry.imaging.structures import LESIONS
from pneumetry.storage.results import load_record
from pneumetry.study.agreement.report import write_agreement_report

READINGS_CSV = (
    "id,reader,percent,severity,rating\na,R1,10.5,mild,4\nb,R1,30,severe,2\nc,R1,0,mild,5\n"
)


@pytest.fixture
def synthetic_study_directory(result, tmp_path):
    """Cases a and b, which have ground-glass opacity, and c, which has no lesion."""

    def set_ground_glass_pattern(record):
        record["severity"]["pattern"] = "ground glass dominant"

    def clear_grades(record):
        record["severity"].update(pattern="none", extent="CT0")

    cases = {
        "a": {"lesion_percent": 12.0, "modify_record": set_ground_glass_pattern},
        "b": {"lesion_percent": 20.0, "modify_record": set_ground_glass_pattern},
        "c": {"lesion_percent": 0.0, "modify_record": clear_grades},
    }
    return create_synthetic_study(tmp_path / "synthetic", result, cases)


def compute_agreement(study_directory, readings_csv):
    """Return the contents of `agreement.json` for a table of readings."""
    readings_path = study_directory.parent / "readings.csv"
    readings_path.write_text(readings_csv, "utf-8")
    write_agreement_report(study_directory, readings_path)
    return json.loads((study_directory / "agreement.json").read_text())


def erase_lesions(result_directory):
    document = ResultDocument(result_directory)
    volume = document.label_volume
    erased_labels = volume.encoding.build_relabel_table(LESIONS, None)[volume.labels]
    volume.extend_stroke(brush_tools.compute_replacement_edit(volume, erased_labels))
    volume.commit_stroke()
    document.save_edits()


def test_agreement_uses_result_before_correction(study_directory):
    records = [load_record(study_directory / case_id) for case_id in "abc"]
    model_percents = np.array([record.measurements.both.lesion_percent for record in records])
    reader_percents = np.array([10.5, 30, 0])
    differences = model_percents - reader_percents
    erase_lesions(study_directory / "a")

    agreement = compute_agreement(study_directory, READINGS_CSV + "gone,R1,5,,\n")

    percent = agreement["percent"]
    assert percent["bias"] == approx(np.mean(differences))
    assert percent["upper_limit"] == approx(percent["bias"] + 1.96 * np.std(differences, ddof=1))
    assert percent["pearson"] == approx(stats.pearsonr(model_percents, reader_percents).statistic)
    assert agreement["extent"]["accuracy"] == approx(2 / 3)
    assert agreement["severity"]["confusion"] == [[2, 0], [1, 0]]
    assert agreement["rating"]["counts"] == {"1": 0, "2": 1, "3": 0, "4": 1, "5": 1}
    assert agreement["failed"] == ["gone"]


def test_severity_has_none_class_if_any_reader_answers_none(synthetic_study_directory):
    readings_csv = READINGS_CSV + "a,R2,,none,\nb,R2,,severe,\nc,R2,,none,\n"
    agreement = compute_agreement(synthetic_study_directory, readings_csv)
    assert agreement["severity"]["labels"] == ["none", "mild", "severe"]
    # R1's answer of 0% and mild counts as none.
    assert np.sum(agreement["severity"]["confusion"], axis=1).tolist() == [3, 1, 2]
    assert agreement["severity"]["confusion"][0][0] == 2
    assert agreement["between_readers"]["severity"]["kappa"] == approx(0.5)


def test_readings_table_accepts_spreadsheet_formatting(synthetic_study_directory):
    spreadsheet_csv = (
        "\ufeffReadings\nID;Reader;Percent;Severity;Rating\n"
        "A;R1;10,5 %;Mild;4,0\n\nb;r1 ;30%;SEVERE;2\nc;R1;0;mild;5\n"
    )
    expected = compute_agreement(synthetic_study_directory, READINGS_CSV)
    assert compute_agreement(synthetic_study_directory, spreadsheet_csv) == expected


@pytest.mark.parametrize(
    ("row", "expected_code"),
    [
        ("x,R2,5,,", "unknown_case"),
        ("a,r1,5,,", "duplicate_reading"),
        ("a,R2,10-20,,", "invalid_reading_percent"),
        ("a,R2,nan%,,", "invalid_reading_percent"),
        ("a,R2,,moderate,", "invalid_reading_severity"),
        ("a,R2,,,3.5", "invalid_reading_rating"),
        ("a,,5,,", "missing_reader_name"),
    ],
)
def test_readings_table_rejects_invalid_row_by_line_number(
    synthetic_study_directory, row, expected_code
):
    with assert_input_error(expected_code) as raised:
        compute_agreement(synthetic_study_directory, READINGS_CSV + row)
    assert "Line 5 " in str(raised.value)
    assert not (synthetic_study_directory / "agreement.json").exists()


def test_readings_table_rejects_fractions(synthetic_study_directory):
    with assert_input_error("reading_percent_is_fraction"):
        compute_agreement(synthetic_study_directory, "id,reader,percent\na,R1,0.1\nb,R1,0.3\n")


@pytest.mark.slow
def test_agreement_page_escapes_reader_name(run_cli, synthetic_study_directory, browser, tmp_path):
    readings_path = tmp_path / "readings.csv"
    readings_path.write_text(READINGS_CSV + "a,<b>$x$,20,,\nb,<b>$x$,25,,\n")
    process = run_cli("agreement", synthetic_study_directory, "--readings", readings_path)
    assert process.returncode == 0, process.stderr
    browser.get((synthetic_study_directory / "agreement.html").as_uri())
    assert "<b>$x$" in browser.find_element("css selector", "#percent thead").text
    assert "Among the readers" in browser.find_element("css selector", "body").text
    assert browser.get_log("browser") == []


@pytest.mark.slow
def test_agreement_command_rejects_study_without_readings(run_cli, synthetic_study_directory):
    process = run_cli("agreement", synthetic_study_directory)
    assert process.returncode == 2
    assert "--readings" in process.stderr


def test_agreement_reports_inter_reader_coefficients_and_outliers(result, tmp_path):
    cases = {f"{index:03}": {"lesion_percent": 8.0 * index} for index in range(12)}
    cases["011"]["review"] = "excluded"
    study_directory = create_synthetic_study(tmp_path / "study", result, cases)
    percents_by_reader = {
        "A": [8 * index + 2 for index in range(12)],
        "B": [7 * index for index in range(12)],
    }
    percents_by_reader["B"][3] = 90
    lines = ["id,reader,percent,Lobar score,severity"]
    for reader, percents in percents_by_reader.items():
        for index, percent in enumerate(percents):
            lobar_score = result.severity.lobar_score + index % 2
            severity = "severe" if percent > 40 else "mild"
            lines.append(f"{index},{reader},{percent},{lobar_score},{severity}")

    agreement = compute_agreement(study_directory, "\n".join(lines))

    assert agreement["excluded"] == ["011"]
    assert agreement["lobar_score"]["bias"] == approx(-5 / 11)
    [outlier] = agreement["outliers"]["percent"]
    assert outlier == {"id": "003", "reader": "B", "model": 24, "reading": 90}
    inter_reader = agreement["between_readers"]
    assert (inter_reader["cases"], inter_reader["lobar_score"]["icc"]) == (11, 1)
    assert inter_reader["icc_ci_low"] < inter_reader["icc"] < inter_reader["icc_ci_high"]
    # Each reader grades 6 of 11 cases as severe, and they disagree on 2.
    assert inter_reader["severity"]["kappa"] == approx((9 / 11 - 61 / 121) / (1 - 61 / 121))
    assert inter_reader["severity"]["kappa_ci_low"] < inter_reader["severity"]["kappa"]
    page_html = (study_directory / "agreement.html").read_text("utf-8")
    assert '<tr class="flagged"><th><a href="003/' in page_html
