import json
import shutil
from dataclasses import replace
from datetime import datetime

import numpy as np
import openpyxl
import pytest
from assertions import assert_input_error
from file_helpers import extract_slab, read_csv_rows, set_viewport_size
from markupsafe import escape
from pytest import approx
from scipy import stats
from study_helpers import add_case_table_column, create_synthetic_study, write_case_rows

from pneumetry import InputError, analyze, cohort, load_study
from pneumetry.cli.tables import print_cohort_summary
from pneumetry.imaging.metadata import PatientMetadata
from pneumetry.measure.twin import measure_twin
from pneumetry.study.cohort.figures import draw_cohort_figures

#: A long name, with characters that HTML and Matplotlib would interpret.
SICK_GROUP = "<i>ventilated in intensive care, with $teroids and$ antivirals"
#: By case ID: the group, patient, timepoint, involvement and hospital's patient ID.
CASES = {
    "s1": (SICK_GROUP, "Anna", "14.04.2021", 50, "00077"),
    "s2": (SICK_GROUP, "\uff41nna ", "25.03.2021", 10, "00077"),
    "s3": (SICK_GROUP, "p2", "01.03.2021", 45, "00277"),
    "s4": (SICK_GROUP.upper(), "p2", "02.04.2021", 55, "00277"),
    "s5": (SICK_GROUP, "p3", "", 30, "00477"),
    "s6": (SICK_GROUP, "p4", "", 38, "00577"),
    "h1": ("healthy", "", "", 1, "00677"),
    "h2": ("healthy", "", "", 0, "00777"),
    "h3": ("healthy", "", "", 12, "00877"),
}
#: The involvement at each patient's first visit.
SICK_PERCENTS = [10, 45, 30, 38]
HEALTHY_PERCENTS = [1, 0, 12]
#: Cells of a clinical table, in the order of `CASES`.
DIED_CELLS = ["no", "no", "yes", "yes", "yes", "Yes", "no", "NA", "no"]
KEY_CELLS_BY_COLUMN = {
    "id": list(CASES),
    "Patient ID": [77, 77, 277, 277, 477, 577, 677, 777, 877],  # Without their leading zeros.
    "AccessionNumber": [f"A{index}" for index in range(len(CASES))],
}
DRAW_FIGURES_TARGET = "pneumetry.study.cohort.figures.draw_cohort_figures"


@pytest.fixture
def create_study(result, tmp_path):
    """A function that creates a study of `CASES`, and of any cases given by keyword."""

    def create_study_directory(**extra_cases):
        cases = {}
        for index, (case_id, cells) in enumerate(CASES.items()):
            group, patient, timepoint, lesion_percent, patient_id = cells
            cases[case_id] = {
                "group": group,
                "patient": patient,
                "timepoint": timepoint,
                "lesion_percent": lesion_percent,
                "mean_hu": -850.0 + 4 * lesion_percent,
                "subject": PatientMetadata(patient_id=patient_id, accession_number=f"A{index}"),
            }
        return create_synthetic_study(tmp_path / "study", result, cases | extra_cases)

    return create_study_directory


@pytest.fixture(autouse=True)
def disable_figures(monkeypatch):
    """Figures take most of a small cohort's time."""
    monkeypatch.setattr(DRAW_FIGURES_TARGET, lambda *_, **__: {})


@pytest.fixture
def enable_figures(disable_figures, monkeypatch):
    monkeypatch.setattr(DRAW_FIGURES_TARGET, draw_cohort_figures)


def mark_scan_partial(record):
    record["scan"]["whole_lungs"] = False


def find_row(statistics, table_name, **cells):
    """Return the only row of a table that has `cells`."""
    [row] = [row for row in statistics.tables[table_name] if cells.items() <= row.items()]
    return row


def find_involvement_row(statistics, table_name, **cells):
    return find_row(statistics, table_name, measure="Involvement (%)", **cells)


def get_note_names(statistics, code):
    [note] = [note for note in statistics.notes if note.code == code]
    return list(note.names)


def test_cohort_counts_each_patient_once(create_study):
    statistics = cohort(create_study())
    test = find_involvement_row(statistics, "group_tests")
    welch_test = stats.ttest_ind(SICK_PERCENTS, HEALTHY_PERCENTS, equal_var=False)
    assert test["p"] == approx(welch_test.pvalue)
    assert test["rank_p"] == approx(stats.mannwhitneyu(SICK_PERCENTS, HEALTHY_PERCENTS).pvalue)
    assert test["p_holm"] == approx(2 * test["p"])  # Density is the only other measure that varies.
    sick = find_involvement_row(statistics, "involvement", group=SICK_GROUP)
    expected_ci_low, _ = stats.t.interval(0.95, 3, np.mean(SICK_PERCENTS), stats.sem(SICK_PERCENTS))
    assert (sick["n"], sick["mean"]) == (4, np.mean(SICK_PERCENTS))
    assert sick["ci_low"] == approx(expected_ci_low)
    healthy = find_involvement_row(statistics, "involvement", group="healthy")
    assert (healthy["ci_low"], healthy["note"]) == (None, "too few for an interval")


@pytest.mark.parametrize(
    ("visit", "expected_mean"), [("last", 43.25), ("mean", 37), ("14.04.2021", 50)]
)
def test_cohort_uses_selected_visit(create_study, visit, expected_mean):
    statistics = cohort(create_study(), visit=visit)
    row = find_involvement_row(statistics, "involvement", group=SICK_GROUP)
    assert row["mean"] == expected_mean


def test_change_table_is_chronological_and_has_every_measure(create_study):
    statistics = cohort(create_study())
    row = find_involvement_row(statistics, "change", patient="Anna", timepoint="14.04.2021")
    assert (row["change_from_first"], row["days"]) == (40, 20)
    assert find_involvement_row(statistics, "change_tests")["difference"] == 25
    summary_names = ("involvement", "physiology", "aeration", "gravity", "other")
    measure_keys = {row["column"] for name in summary_names for row in statistics.tables[name]}
    assert {row["column"] for row in statistics.tables["change"]} == measure_keys
    assert {"lobar_score", "consolidation_percent", "emphysema_percent"} < measure_keys


def test_cohort_notes_name_omitted_unsaved_and_outdated_cases(create_study, capsys):
    def set_older_release(record):
        record["versions"]["pneumetry"] = record["origins"]["lungs"]["release"] = "0.3.0"
        record["origins"]["lungs"]["steps"][0]["models"]["lungs"] = "0" * 64

    study_directory = create_study(
        half={"group": "healthy", "modify_record": mark_scan_partial},
        deleted={"group": "healthy"},
        old={"modify_record": set_older_release},
    )
    shutil.rmtree(study_directory / "deleted")
    (study_directory / "s5/edits/unsaved").mkdir(parents=True)
    (study_directory / "s5/edits/unsaved/000001.npz").touch()
    load_study(study_directory).review("h3", "excluded")

    statistics = cohort(study_directory)
    print_cohort_summary(statistics)

    stdout = capsys.readouterr().out
    expected_case_ids = {
        "failed": "deleted",
        "excluded": "h3",
        "partial": "half",
        "unsaved": "s5",
        "release_0.3.0": "old",
    }
    for code, case_id in expected_case_ids.items():
        assert get_note_names(statistics, code) == [case_id]
        assert f"(1): {case_id}" in stdout
    with pytest.raises(InputError) as raised:
        load_study(study_directory).record("deleted")
    assert f"deleted: {escape(raised.value)}" in statistics.page.read_text("utf-8")
    assert find_row(statistics, "severity", group="healthy")["left_out"] == "h3 half deleted"


def test_cohort_includes_requested_partial_scan_except_for_volumes(create_study):
    study_directory = create_study(half={"group": "healthy", "modify_record": mark_scan_partial})
    with_option = cohort(study_directory, include_partial=True)
    add_case_table_column(study_directory, "review", {"half": "accepted"}.get)
    with_review = cohort(study_directory)
    for statistics in (with_option, with_review):
        assert find_involvement_row(statistics, "involvement", group="healthy")["n"] == 4
        assert find_row(statistics, "physiology", group="healthy", column="gas_ml")["n"] == 3


def test_cohort_rejects_mixed_models_unless_layer_is_corrected(create_study):
    def set_other_model(record):
        record["origins"]["lesions"]["steps"][0]["models"]["lesions"] = "0" * 64

    study_directory = create_study(mismatched={"modify_record": set_other_model})
    with assert_input_error("mixed_pipelines") as raised:
        cohort(study_directory)
    raised.match(r"mismatched.*lesions")

    record_path = study_directory / "mismatched/result.json"
    record = json.loads(record_path.read_text())
    record["origins"]["lesions"]["kind"] = "corrected"
    record_path.write_text(json.dumps(record))
    assert find_row(cohort(study_directory), "severity", group="no group")["edited"] == 1


def test_cohort_separates_prone_from_supine(create_study):
    def set_prone_position(record):
        record["scan"]["position"] = "prone"

    statistics = cohort(create_study(p={"group": "healthy", "modify_record": set_prone_position}))
    scan_counts = {group.name: len(group.selected_scans) for group in statistics.groups[1:]}
    assert scan_counts == {"healthy, supine": 3, "healthy, prone": 1}


def test_cohort_reads_shared_study_saved_by_spreadsheet(create_study):
    study_directory = create_study()
    expected_tables = cohort(study_directory).tables
    shutil.rmtree(study_directory / "private")
    rows = [row | {"status": "OK"} for row in read_csv_rows(study_directory / "cases.csv")]
    write_case_rows(study_directory, rows, ";")
    assert cohort(study_directory).tables == expected_tables
    write_case_rows(study_directory, [*rows, {"id": "Total"}])
    with assert_input_error("invalid_case_status") as raised:
        cohort(study_directory)
    assert raised.match("Line 11 ")


@pytest.mark.parametrize("key_column", KEY_CELLS_BY_COLUMN)
def test_cohort_joins_workbook_without_leaking_identifiers(create_study, tmp_path, key_column):
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("Outcomes")
    rows = [
        [key, died, datetime(2021, 3, 1)]
        for key, died in zip(KEY_CELLS_BY_COLUMN[key_column], DIED_CELLS, strict=True)
    ]
    for row in [["Ward 3"], [], [key_column, "Died", "Admitted"], *rows, ["99123", "yes"]]:
        sheet.append(row)
    clinical_path = tmp_path / "clinical.xlsx"
    workbook.save(clinical_path)

    statistics = cohort(create_study(), clinical=clinical_path, outcome="died", by="died")

    row = find_row(statistics, "outcome", measure="lesion_percent")
    assert (row["auc"], row["cut_off"], row["n_positive"], row["n_negative"]) == (1, 30, 3, 3)
    assert [len(group.selected_scans) for group in statistics.groups] == [3, 3, 1]
    is_case_id = key_column == "id"
    expected_line = "line 13 (99123)" if is_case_id else "line 13"
    assert get_note_names(statistics, "unmatched_rows") == [expected_line]
    assert get_note_names(statistics, "no_outcome") == ["h2"]
    output_text = "".join(path.read_text("utf-8") for path in statistics.page.parent.iterdir())
    assert ("99123" in output_text) == is_case_id
    assert "2021-03-01" not in output_text


def test_cohort_correlates_and_bins_numeric_column(create_study, tmp_path):
    stay_cells = ["4", "3,5", "21", "30", "9", "15", "1", "0", "2"]
    lines = map(";".join, zip(CASES, stay_cells, strict=True))
    (tmp_path / "stay.csv").write_text("\n".join(["ID;Days in hospital", *lines]))
    column = "days_in_hospital"

    statistics = cohort(create_study(), clinical=tmp_path / "stay.csv", outcome=column, by=column)

    expected = stats.spearmanr(SICK_PERCENTS + HEALTHY_PERCENTS, [3.5, 21, 9, 15, 1, 0, 2])
    row = find_row(statistics, "outcome", measure="lesion_percent")
    assert row["rho"] == approx(expected.statistic)
    ranges = [group.name.removeprefix(f"{column} ") for group in statistics.groups]
    assert ranges == ["0 to 2", "3.5 to 4", "9 to 15", "21 to 30"]


@pytest.mark.parametrize(
    ("clinical_csv", "options", "expected_code", "expected_text"),
    [
        ("id,died\nx,1", {}, "no_clinical_match", ""),
        ("patient,died\np2,1\nP2,0", {}, "conflicting_clinical_rows", "Lines 2 and 3"),
        ("id,patient,died\ns5,p4,1\ns6,p3,0", {}, "conflicting_clinical_keys", ""),
        ("id,died\ns5,1", {"by": "ward"}, "unknown_column", "died"),
        ("id,died\ns5,1\ns6,1", {"outcome": "died"}, "constant_outcome", ""),
        ("id,crp\ns5,1\ns6,2\nh1,<5", {"outcome": "crp"}, "nonnumeric_outcome", "case h1"),
        ('id,crp\ns5,900\ns6,"1,250"\nh1,5', {"outcome": "crp"}, "ambiguous_number_separator", ""),
        ("id,died\ns5,1\ns6,0", {"visit": "second"}, "unknown_visit", "first, last, mean"),
    ],
)
def test_cohort_rejects_invalid_clinical_table_or_option(
    create_study, tmp_path, clinical_csv, options, expected_code, expected_text
):
    (tmp_path / "clinical.csv").write_text(clinical_csv)
    with assert_input_error(expected_code) as raised:
        cohort(create_study(), clinical=tmp_path / "clinical.csv", **options)
    assert expected_text in str(raised.value)


def test_cohort_rejects_clinical_table_without_key_column(create_study, tmp_path):
    (tmp_path / "clinical.csv").write_text("name,died\ns1,1")
    with assert_input_error("missing_key_column"):
        cohort(create_study(), clinical=tmp_path / "clinical.csv")


@pytest.mark.parametrize("use_generator", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_cohort_tests_scans_against_twins_and_healthy_group(
    phantom, result, tmp_path, use_generator
):
    if use_generator:
        result = analyze(extract_slab(phantom.scan, 0, None, 2), method="twin")
    else:
        twin = measure_twin(phantom.scan, result.lungs.axial, result.measurements)
        result = replace(result, twin=twin)
    scan_hu = [result.measurements.both.mean_hu + offset_hu for offset_hu in (0, 30, 45)]
    twin_hu = [result.twin.measurements.both.mean_hu] * 3
    cases = {f"s{index}": {"group": "sick", "mean_hu": hu} for index, hu in enumerate(scan_hu)}

    statistics = cohort(
        create_synthetic_study(tmp_path, result, cases | {"h": {"group": "Control"}})
    )

    row = find_row(statistics, "twin_tests", a="sick: scan", b="sick: twin", column="mean_hu")
    assert (row["test"], row["p"]) == ("paired", approx(stats.ttest_rel(scan_hu, twin_hu).pvalue))
    row = find_row(statistics, "twin_tests", a="sick: twin", column="gas_ml")
    assert row["b"] == "Control: scan"


def test_cohort_writes_svg_figures(create_study, enable_figures):
    study_directory = create_study()
    add_case_table_column(study_directory, "died", dict(zip(CASES, DIED_CELLS, strict=True)).get)
    cohort_directory = cohort(study_directory, outcome="died").page.parent
    figure_names = {path.stem for path in cohort_directory.glob("*.svg")}
    assert figure_names >= {"groups", "groups_gas_ml", "gravity", "change", "outcome"}


@pytest.mark.slow
def test_cohort_page_sorts_cases_links_files_and_escapes_text(
    create_study, enable_figures, browser
):
    def read_case_ids():
        cells = browser.find_elements("css selector", "#cases tbody th")
        return [cell.get_attribute("textContent") for cell in cells]

    study_directory = create_study(half={"modify_record": mark_scan_partial})
    add_case_table_column(study_directory, "died", dict(zip(CASES, DIED_CELLS, strict=True)).get)
    page_path = cohort(study_directory, outcome="died").page
    browser.get(page_path.as_uri())
    assert read_case_ids()[0] == "half"
    assert SICK_GROUP in browser.find_element("css selector", "#involvement").text
    assert browser.execute_script(
        "return [...document.images].every((image) => image.naturalWidth > 100)"
    )
    browser.find_element("css selector", "#cases thead button").click()
    assert read_case_ids() == sorted([*CASES, "half"])
    hrefs = {link.get_dom_attribute("href") for link in browser.find_elements("css selector", "a")}
    assert hrefs >= {path.name for path in page_path.parent.iterdir()} - {page_path.name}
    with set_viewport_size(browser, 360, 700):
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
    for figure_name in ("groups", "gravity", "change"):
        browser.get(page_path.with_name(f"{figure_name}.svg").as_uri())
        visible_text = browser.execute_script(
            """const frame = document.documentElement.getBoundingClientRect();
            return [...document.querySelectorAll("text")].filter((text) => {
              const box = text.getBoundingClientRect();
              return box.left >= frame.left && box.right <= frame.right
                && box.bottom <= frame.bottom;
            }).map((text) => text.textContent.trim()).join(" ")"""
        )
        assert SICK_GROUP in visible_text
