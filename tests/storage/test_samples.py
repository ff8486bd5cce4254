"""What earlier releases stored still opens whole. Samples are added, and never regenerated."""

import json
import shutil

import nibabel
import numpy as np
import pytest
from assertions import assert_input_error
from pytest import approx
from result_helpers import SAMPLES_DIRECTORY

from pneumetry import LabelMap, Model, analyze, cohort, load_result, load_study
from pneumetry.editing.document import ResultDocument
from pneumetry.followup.change import find_compared_result_directories, load_change_record
from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.storage.readings import get_unedited_mask_hashes, load_readings
from pneumetry.storage.results import serialize_record
from pneumetry.study.agreement.report import write_agreement_report
from pneumetry.study.visit_comparison import load_comparison_rows


@pytest.fixture
def copy_sample(tmp_path):
    return lambda name: shutil.copytree(SAMPLES_DIRECTORY / name, tmp_path / name)


@pytest.fixture
def v1_case_directory(copy_sample):
    """A twin result of format 1, with saved edits, unsaved edits and a reading."""
    return copy_sample("study-1") / "case-0001"


def assert_contains(actual, expected):
    """Assert that `actual` has every key and value of `expected`, recursively."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    else:
        assert actual == expected


def compute_lesion_dice(result, phantom):
    return compute_overlap_metrics(result.lesions.axial > 0, phantom.lesions.axial > 0).dice


@pytest.mark.parametrize(
    "name",
    [
        "result-1",
        "study-1/case-0001",
        "study-1/case-0001/edits/model",
        "result-2",
        "change-1/after",
    ],
)
def test_load_result_keeps_every_stored_key_and_volume(name):
    directory = SAMPLES_DIRECTORY / name
    stored, loaded = json.loads((directory / "result.json").read_text()), load_result(directory)
    del stored["files"], stored["format_version"]
    assert_contains(json.loads(json.dumps(serialize_record(loaded))), stored)
    volume_names = {path.name.removesuffix(".nii.gz") for path in directory.glob("*.nii.gz")}
    assert loaded.volumes.keys() == volume_names


def test_v1_result_has_numbers_that_match_its_masks():
    result = load_result(SAMPLES_DIRECTORY / "result-1")
    both, voxel_ml = result.measurements.both, result.lungs.grid.voxel_ml
    assert both.volume_ml == approx((result.lungs.array > 0).sum() * voxel_ml)
    assert both.lesion_ml == approx((result.lesions.array > 0).sum() * voxel_ml)
    assert result.severity.lobar_score == sum(result.severity.lobe_scores.values())


def test_v1_result_keeps_saved_and_unsaved_edits(v1_case_directory):
    unedited = load_result(v1_case_directory / "edits/model")
    document = ResultDocument(v1_case_directory)
    saved, unsaved_left = (
        document.record.measurements,
        document.label_volume.compute_region_metrics("left"),
    )
    assert not unedited.edited
    assert document.record.edited and document.has_unsaved_edits
    assert saved.right.lesion_ml < unedited.measurements.right.lesion_ml - 20
    assert unsaved_left.consolidation_ml > saved.left.consolidation_ml + 5
    document.save_edits()
    reloaded = load_result(v1_case_directory)
    np.testing.assert_array_equal(reloaded.maps["difference"], unedited.maps["difference"])
    assert reloaded.measurements.left.lesion_ml == unsaved_left.lesion_ml


def test_v1_result_identifies_corrected_layer(v1_case_directory):
    kinds = {name: item.kind for name, item in load_result(v1_case_directory).origins.items()}
    assert kinds == {"lungs": "model", "lesions": "corrected", "difference": "model"}


def test_v1_result_is_unedited_after_save(copy_sample):
    directory = copy_sample("result-1")
    before = load_result(directory)
    ResultDocument(directory).save_edits()
    after = load_result(directory)
    assert (after.edited, after.origins["lobes"].kind) == (False, "given")
    for name, lobe in before.lobes.items():
        assert after.lobes[name].volume_ml == approx(lobe.volume_ml)


def test_v1_study_supports_agreement_and_cohort(v1_case_directory):
    [reading] = load_readings(v1_case_directory)
    assert (reading.percent, reading.rating, reading.slice_ratings) == (12.5, 4, {14: 5})
    assert reading.masks == get_unedited_mask_hashes(v1_case_directory)
    assert write_agreement_report(v1_case_directory.parent).columns[0][1].percent.n == 1
    assert cohort(v1_case_directory.parent).groups[0].summarize_counts()["edited"] == 1


def test_v1_and_v2_readings_load_together(v1_case_directory):
    readings_directory = v1_case_directory / "readings"
    shutil.copytree(SAMPLES_DIRECTORY / "readings-2", readings_directory, dirs_exist_ok=True)
    assert {
        item.reader: (item.percent, item.severity, item.lobar_score, item.rating, item.seed is None)
        for item in load_readings(v1_case_directory)
    } == {
        "R1": (12.5, "mild", None, 4, True),
        "R2": (15, "severe", 9, 3, False),
        "R3": (0, "none", None, None, False),
    }
    assert write_agreement_report(v1_case_directory.parent).columns[0][1].percent.n == 3


def test_v2_study_keeps_visits_reviews_and_comparisons(copy_sample):
    study = load_study(copy_sample("study-2"))
    [patient] = study.patients
    visits = [(visit.days, visit.cases[0].id) for visit in patient.visits]
    assert visits == [(0, "case-0002"), (20, "case-0001")]
    study.review("case-0001", "excluded")
    cells = [(row["group"], row["review"], row["comment"]) for row in study.rows]
    assert cells == [("sick", "excluded", None), ("sick", "accepted", "Seen.")]
    assert ",A1,20210325," in (study.folder / "private/key.csv").read_text()
    assert load_comparison_rows(study.folder)[0]["id"] == "case-0002--case-0001"


def test_v2_result_keeps_saved_and_unsaved_edits(copy_sample):
    directory = copy_sample("result-2")
    saved, document = load_result(directory), ResultDocument(directory)
    kinds = {name: saved.origins[name].kind for name in ("lesions", "lobes", "pleura")}
    assert kinds == {"lesions": "model", "lobes": "given", "pleura": "corrected"}
    assert load_result(directory / "edits/model").pleura.right.effusion_ml == 0
    assert document.has_unsaved_edits
    document.save_edits()
    reloaded = load_result(directory)
    assert reloaded.pleura.right.effusion_ml == saved.pleura.right.effusion_ml > 20
    assert (
        reloaded.measurements.left.consolidation_ml > saved.measurements.left.consolidation_ml + 5
    )


def test_v1_comparison_has_numbers_that_match_its_map():
    directory = SAMPLES_DIRECTORY / "change-1"
    change = load_change_record(directory)
    before, after = map(load_result, find_compared_result_directories(directory))
    is_new = np.asarray(nibabel.load(directory / "change.nii.gz").dataobj) == 1
    assert (change.verdict, change.before.sha256) == ("worse", before.image.sha256)
    assert change.measurements.both.new_ml == approx(is_new.sum() * after.lungs.grid.voxel_ml)
    band_tissue_g = sum(band.tissue_g for band in change.recruitment.bands)
    assert change.recruitment.tissue_g == approx(band_tissue_g)


def test_newer_reading_or_edit_is_refused(v1_case_directory):
    [reading_path] = v1_case_directory.glob("readings/*")
    [edit_path] = v1_case_directory.glob("edits/unsaved/*")
    reading = json.loads(reading_path.read_text())
    reading_path.write_text(json.dumps(reading | {"format_version": 99}))
    np.savez(edit_path, format_version=99)
    for load in (load_readings, ResultDocument):
        with assert_input_error("unsupported_format_version"):
            load(v1_case_directory)


@pytest.mark.parametrize("name", ["model-1", "ensemble-1", "twin-1"])
def test_v1_model_segments_phantom(phantom, name):
    assert compute_lesion_dice(analyze(phantom.scan, model=SAMPLES_DIRECTORY / name), phantom) > 0.7


def test_v2_models_reproduce_their_output(phantom):
    # The sample's chest and lobe networks are untrained, so their output is only pinned.
    scan, model = phantom.scan, Model(SAMPLES_DIRECTORY / "model-2")
    lobe_model = Model(SAMPLES_DIRECTORY / "lobes-2")
    coarse_hu = model.chest.spec.resample_volume(scan.axial, scan.grid.axial_spacing_mm)
    assert model.chest.predict_probabilities(coarse_hu).lung.mean() == approx(0.267, abs=0.005)
    no_pleura = LabelMap(np.zeros_like(phantom.lungs.axial), scan.grid)
    result = analyze(
        scan, lungs=phantom.lungs, pleura=no_pleura, model=model, lobe_model=lobe_model
    )
    assert compute_lesion_dice(result, phantom) > 0.7
    assert result.method.models["lobes"] == lobe_model.hashes["lobes"]
    np.testing.assert_array_equal(result.maps["lobes"] > 0, result.lungs.axial > 0)
