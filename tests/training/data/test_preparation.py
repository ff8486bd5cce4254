from pathlib import Path

from assertions import assert_input_error

from pneumetry import Model
from pneumetry.io.case_list import CaseListEntry
from pneumetry.segmentation.model import TrainingScanFingerprint
from pneumetry.training.data.preparation import merge_training_scans, split_training_cases

CASES = [
    CaseListEntry(str(index), index, Path(), patient=str(index // 2), fold=str(index % 3))
    for index in range(12)
]


def test_split_training_cases_keeps_each_patient_in_one_set():
    training_cases, held_out_cases = split_training_cases(CASES, None)
    assert [case.id for case in training_cases] == ["4", "5", "10", "11"]
    assert len(held_out_cases) == 8


def test_split_training_cases_holds_out_nothing_for_none():
    assert split_training_cases(CASES, "none") == (CASES, [])


def test_split_training_cases_rejects_unknown_fold():
    with assert_input_error("unknown_fold"):
        split_training_cases(CASES, "3")


def test_merge_training_scans_appends_new_scans_without_duplicates():
    model = Model()
    inherited_scans = model.manifest.trained_on
    new_scan = TrainingScanFingerprint("0" * 64, [])
    merged_scans = merge_training_scans([model, None, model], [inherited_scans[0], new_scan])
    assert merged_scans == [*inherited_scans, new_scan]
