"""`compare` on two visits of the phantom, whose respiratory motion and lesions are known."""

import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import (
    IDENTIFYING_VALUES,
    collect_warning_codes,
    extract_slab,
    find_overflowing_elements,
    make_slice_datasets,
    replace_axial_voxels,
    set_viewport_size,
    write_dicom_datasets,
)
from pytest import approx
from scipy import ndimage

from pneumetry import LabelMap, Scan, analyze, compare, correct
from pneumetry.followup.change import find_compared_result_directories, load_change_record
from pneumetry.followup.focus_matching import match_foci
from pneumetry.imaging.metadata import AcquisitionMetadata, IdentifyingMetadata, PatientMetadata
from pneumetry.imaging.structures import CONSOLIDATION, GROUND_GLASS, LEFT_LUNG
from pneumetry.synthesis.breathing import (
    apply_breathing_displacement,
    compute_breathing_displacement,
)
from pneumetry.synthesis.phantom import make_phantom

SPACING_MM = (4, 2.5, 2.5)
LAYER_NAMES = ("lungs", "lesions", "lobes")
#: A sphere of 40 mL in the left upper lobe.
NEW_LESION_CENTER, NEW_LESION_RADIUS_MM = (48, 50, 102), 21.2


def analyze_with_masks(scan, masks):
    """Measure `scan` with its true axial masks and no pleural finding, so that no network runs."""
    label_maps = {name: LabelMap(axial, scan.grid) for name, axial in masks.items()}
    return analyze(scan, pleura=LabelMap(np.zeros_like(masks["lungs"]), scan.grid), **label_maps)


def copy_masks(result):
    return {name: result.volumes[name].copy() for name in LAYER_NAMES}


def set_patient(result, **patient_fields):
    identity = IdentifyingMetadata(patient=PatientMetadata(**patient_fields))
    scan = Scan(result.image.hu, result.image.grid.affine, identity=identity)
    return replace(result, scan_source=scan)


@pytest.fixture(scope="module")
def baseline():
    phantom = make_phantom(SPACING_MM)
    masks = {name: getattr(phantom, name).axial for name in LAYER_NAMES}
    return analyze_with_masks(phantom.scan, masks)


@pytest.fixture(scope="module")
def displacement_mm(baseline):
    return compute_breathing_displacement(baseline.image, baseline.lungs.axial, 20)


@pytest.fixture(scope="module")
def inspiration(baseline, displacement_mm):
    """The baseline after a deeper inspiration, with the same lesions."""
    displacement_voxels = displacement_mm / np.reshape(SPACING_MM, (3, 1, 1, 1))
    points = np.indices(displacement_mm.shape[1:]) + displacement_voxels
    masks = {
        name: ndimage.map_coordinates(mask, points, order=0)
        for name, mask in copy_masks(baseline).items()
    }
    hu = apply_breathing_displacement(baseline.image, baseline.image.axial, displacement_mm)
    return analyze_with_masks(replace_axial_voxels(baseline.image, hu), masks)


@pytest.fixture(scope="module")
def followup(inspiration):
    """One left lesion has resolved, another is new, and the consolidation is now ground glass."""
    hu = inspiration.image.axial.copy()
    masks = copy_masks(inspiration)
    lesions = masks["lesions"]
    is_resolved = (masks["lungs"] == LEFT_LUNG.code) & (lesions > 0)
    is_faded = lesions == CONSOLIDATION.code
    hu[is_resolved] = np.where(hu[is_resolved] > -300, hu[is_resolved], -850)
    lesions[is_resolved] = 0
    hu[is_faded] = -540
    lesions[is_faded] = GROUND_GLASS.code
    axes = zip(np.indices(hu.shape), NEW_LESION_CENTER, SPACING_MM, strict=True)
    squared_distances = sum(((index - center) * mm) ** 2 for index, center, mm in axes)
    is_new = squared_distances < NEW_LESION_RADIUS_MM**2
    hu[is_new] = 0.55 * hu[is_new]
    lesions[is_new] = GROUND_GLASS.code
    return analyze_with_masks(replace_axial_voxels(inspiration.image, hu), masks)


@pytest.fixture(scope="module")
def change(baseline, followup):
    return compare(baseline, followup)


def test_compare_recovers_respiratory_motion_and_reports_no_change(
    baseline, inspiration, displacement_mm
):
    change = compare(baseline, inspiration)
    is_lung = inspiration.lungs.axial > 0
    points = np.array(np.nonzero(is_lung))
    estimated_mm = (change.warp(points) - points) * np.array(SPACING_MM)[:, None]
    assert np.linalg.norm(estimated_mm - displacement_mm[:, is_lung], axis=0).mean() < 2
    sample = points[:, ::999]
    round_trip = change.warp.transform_indices_inverse(change.warp(sample))
    np.testing.assert_allclose(round_trip, sample, atol=0.1)
    warped_hu = change.maps["before"][is_lung]
    assert np.corrcoef(warped_hu, inspiration.image.axial[is_lung])[0, 1] > 0.95
    both = change.measurements.both
    assert both.new_ml + both.resolved_ml < 0.05 * both.after_lesion_ml
    assert (change.verdict, change.registration.folded_percent) == ("no measurable change", 0)
    assert change.summary.startswith("No measurable change")
    assert {focus.course for focus in change.foci} == {"unchanged"}


def test_compare_measures_new_resolved_and_faded_lesion(baseline, inspiration, change):
    left, right = change.measurements.left, change.measurements.right
    assert (left.new_ml, left.new_g) == approx((40, 22), rel=0.08)
    assert left.resolved_ml == approx(inspiration.measurements.left.lesion_ml, rel=0.08)
    baseline_left = baseline.measurements.left
    expected_mass_g = baseline_left.lesion_ml * (1 + baseline_left.lesion_mean_hu / 1000)
    assert left.resolved_g == approx(expected_mass_g, rel=0.12)
    assert right.faded_ml == approx(inspiration.measurements.right.consolidation_ml, rel=0.1)
    assert right.new_ml + right.resolved_ml + right.consolidated_ml < 0.03 * right.after_lesion_ml


def test_change_volumes_agree_with_change_map_and_lobes(followup, change):
    both = change.measurements.both
    assert both.new_ml + both.persistent_ml == approx(followup.measurements.both.lesion_ml)
    map_volumes_ml = np.bincount(change.maps["change"].ravel())[1:] * followup.lungs.grid.voxel_ml
    assert map_volumes_ml == approx([both.new_ml, both.resolved_ml, both.persistent_ml])
    assert change.lobes["left_upper"].new_ml == approx(change.measurements.left.new_ml, abs=1)


def test_compare_classifies_course_of_each_focus(change):
    courses = sorted(focus.course for focus in change.foci)
    assert courses == ["new", "resolved", "unchanged", "unchanged"]


def test_match_foci_groups_foci_that_have_merged(baseline, change):
    def analyze_boxes(*slice_ranges):
        masks = copy_masks(baseline)
        masks["lesions"][:] = 0
        for start, stop in slice_ranges:
            masks["lesions"][start:stop, 48:53, 100:105] = GROUND_GLASS.code
        return analyze_with_masks(baseline.image, masks)

    separate = analyze_boxes((44, 47), (49, 52))
    merged = analyze_boxes((44, 52))
    identity_warp = replace(change.warp, offsets=np.zeros_like(change.warp.offsets))
    overlap = (separate.lesions.axial > 0)[identity_warp.box]
    all_slices = slice(0, len(baseline.lungs.axial))
    (group,) = match_foci(separate, merged, identity_warp, overlap, (all_slices, all_slices))
    assert (group.before, group.after) == ([1, 2], [1])
    assert group.before_ml == approx(separate.measurements.both.lesion_ml)


def test_summary_names_new_lesion_and_change_of_pattern(change):
    new_ml = change.measurements.both.new_ml
    assert f"{new_ml:.0f} mL of lesion is new, mostly in the left upper lobe" in change.summary
    assert "of consolidation has become ground glass" in change.summary


def test_saved_change_can_be_loaded_with_its_results(change, tmp_path):
    directory = change.save(tmp_path / "out", export="pdf")
    assert load_change_record(directory).measurements == change.measurements
    assert (directory / "report.pdf").read_bytes().startswith(b"%PDF")
    expected_directories = [directory / "before", directory / "after"]
    assert find_compared_result_directories(directory) == expected_directories
    (directory / "after").rename(tmp_path / "moved")
    with assert_input_error("missing_compared_results"):
        find_compared_result_directories(directory)


def test_save_rejects_export_other_than_pdf(change, tmp_path):
    with assert_input_error("unsupported_comparison_export"):
        change.save(tmp_path, export="slicer")


@pytest.mark.slow
def test_compare_uses_corrected_masks(baseline):
    no_lesions = LabelMap(np.zeros_like(baseline.lesions.axial), baseline.lungs.grid)
    change = compare(baseline, correct(baseline, lesions=no_lesions))
    assert (change.verdict, change.after.edited) == ("better", True)
    expected_ml = baseline.measurements.both.lesion_ml
    assert change.measurements.both.resolved_ml == approx(expected_ml, rel=0.01)


@pytest.mark.parametrize("is_later_truncated", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_compare_is_restricted_to_lung_that_both_scans_cover(
    baseline, inspiration, is_later_truncated
):
    masks = {name: mask[36:] for name, mask in copy_masks(inspiration).items()}
    truncated = analyze_with_masks(extract_slab(inspiration.image, 36, None), masks)
    change = compare(baseline, truncated) if is_later_truncated else compare(truncated, baseline)
    assert (change.verdict, change.lobar_score_change) == ("no measurable change", None)
    assert "different_coverage" in collect_warning_codes(change)
    assert abs(change.measurements.both.lesion_percent_change) < 1.5
    assert "resolved" not in {focus.course for focus in change.foci}


def test_compare_rejects_different_patient_ids(baseline):
    with assert_input_error("different_patients") as raised:
        compare(set_patient(baseline, patient_id="A"), set_patient(baseline, patient_id="B"))
    assert "different patient IDs" in str(raised.value)


def test_compare_rejects_reversed_study_dates(baseline):
    earlier = set_patient(baseline, patient_id="A", study_date="20210325")
    later = set_patient(baseline, patient_id="a ", study_date="20210414")
    with assert_input_error("scans_out_of_order") as raised:
        compare(later, earlier)
    assert "20 days after the second" in str(raised.value)


def test_compare_rejects_short_scan(baseline):
    with assert_input_error("scan_too_short_to_register") as raised:
        compare(baseline, extract_slab(baseline.image, 30, 35))
    assert "20 mm" in str(raised.value)


@pytest.fixture(scope="module")
def other_patient(baseline):
    """The baseline's masks, with a different vessel pattern."""
    hu = baseline.image.axial
    is_lung = baseline.lungs.axial > 0
    shifted_hu = np.roll(np.where(is_lung, hu, -850), (6, 9), (0, 1))
    scan = replace_axial_voxels(baseline.image, np.where(is_lung, shifted_hu, hu))
    return analyze_with_masks(scan, copy_masks(baseline))


@pytest.mark.slow
def test_compare_rejects_different_vessel_pattern(baseline, other_patient):
    with assert_input_error("different_patients") as raised:
        compare(baseline, other_patient)
    assert "vessels do not match" in str(raised.value)
    assert "same_patient=True" in str(raised.value)


@pytest.mark.slow
def test_compare_gives_only_totals_if_registration_fails(baseline, other_patient, tmp_path):
    change = compare(baseline, other_patient, same_patient=True)
    assert (change.measurements.both.new_ml, change.maps, change.foci) == (None, {}, None)
    assert change.measurements.both.lesion_percent_change == 0
    assert "registration_failed" in collect_warning_codes(change)
    html = (change.save(tmp_path) / "report.html").read_text("utf-8")
    assert "could not bring the vessels together" in html


@pytest.fixture(scope="module")
def is_collapsed(baseline):
    """The aerated voxels of the dorsal sixth of the lungs."""
    hu = baseline.image.axial
    is_lung = baseline.lungs.axial > 0
    lung_rows = np.flatnonzero(is_lung.any(axis=(0, 2)))
    is_dorsal = np.arange(hu.shape[1])[:, None] > lung_rows[-1] - len(lung_rows) // 6
    return is_lung & is_dorsal & (hu < -100)


@pytest.fixture(scope="module")
def low_pressure(baseline, is_collapsed):
    hu = baseline.image.axial.copy()
    hu[is_collapsed] = 0
    return analyze_with_masks(replace_axial_voxels(baseline.image, hu), copy_masks(baseline))


def test_recruitment_equals_collapsed_tissue_in_dorsal_band(baseline, low_pressure, is_collapsed):
    acquisition = AcquisitionMetadata(position="prone", thickness_mm=9, has_contrast=True)
    prone_scan = Scan(baseline.image.hu, baseline.image.grid.affine, acquisition=acquisition)
    prone = analyze_with_masks(prone_scan, copy_masks(baseline))
    change = compare(low_pressure, prone, recruitment=True)

    voxel_ml = prone_scan.grid.voxel_ml
    expected_g = is_collapsed.sum() * voxel_ml
    expected_gas_ml = -baseline.image.axial[is_collapsed].sum() / 1000 * voxel_ml
    recruitment = change.recruitment
    assert recruitment.percent == approx(100 * expected_g / low_pressure.measurements.both.tissue_g)
    band_tissue_g = [band.tissue_g for band in recruitment.bands]
    assert band_tissue_g == approx([0, 0, 0, 0, 0, expected_g], abs=0.01)
    assert recruitment.gas_ml_change == approx(expected_gas_ml)

    lung_rows = np.flatnonzero(baseline.lungs.axial.any(axis=(0, 2)))
    assert (change.maps["recruitment"][is_collapsed] == 1).mean() > 0.7
    assert not change.maps["recruitment"][:, : lung_rows[len(lung_rows) // 2]].any()
    assert collect_warning_codes(change) >= {"different_thickness", "different_contrast"}
    assert "different_effusion" not in collect_warning_codes(change)
    assert change.summary.startswith(f"{expected_g:.0f} g of tissue was recruited")
    assert "resolved" not in change.summary


@pytest.mark.slow
def test_recruitment_warns_if_collapsed_lung_is_labeled_effusion(low_pressure, is_collapsed):
    mislabeled = correct(low_pressure, pleura=LabelMap(is_collapsed, low_pressure.lungs.grid))
    change = compare(low_pressure, mislabeled, recruitment=True)
    assert "different_effusion" in collect_warning_codes(change)


@pytest.mark.slow
def test_compare_reanalyzes_results_of_different_methods(baseline):
    change = compare(analyze(baseline.image), analyze(baseline.image, method="threshold"))
    assert (change.verdict, change.before.method) == ("no measurable change", "threshold")
    assert "analysed_again" in collect_warning_codes(change)


@pytest.mark.slow
def test_compare_command_analyzes_scans_and_writes_no_identifier(
    run_cli, baseline, followup, browser, tmp_path
):
    earlier_datasets = make_slice_datasets(baseline.image, ConvolutionKernel="B30f")
    later_datasets = make_slice_datasets(
        followup.image, 2, StudyDate="20200327", ConvolutionKernel="B70f"
    )
    earlier_path = write_dicom_datasets(tmp_path / "Secret 1", earlier_datasets)
    later_path = write_dicom_datasets(tmp_path / "Secret 2", later_datasets)
    output_directory = tmp_path / "out"
    assert run_cli("compare", later_path, earlier_path, "-o", output_directory).returncode == 2
    assert not output_directory.exists()
    process = run_cli(
        "compare", earlier_path, later_path, "-o", output_directory, "--export", "pdf"
    )
    assert process.returncode == 0, process.stderr

    directory = output_directory.rename(tmp_path / "moved")
    stored = json.loads((directory / "change.json").read_text())
    assert (stored["format_version"], stored["interval_days"]) == (1, 10)
    assert "different_kernel" in collect_warning_codes(load_change_record(directory))
    change_map = np.asarray(nibabel.load(directory / "change.nii.gz").dataobj)
    new_ml = (change_map == 1).sum() * followup.lungs.grid.voxel_ml
    assert new_ml > 20
    assert new_ml == approx(stored["measurements"]["both"]["new_ml"])
    expected_directories = [directory / "before", directory / "after"]
    assert find_compared_result_directories(directory) == expected_directories

    identifiers = [value.encode() for value in (*IDENTIFYING_VALUES, "20200327")]
    for path in directory.rglob("*"):
        if path.is_file() and "private" not in path.parts:
            content = path.read_bytes()
            assert not any(identifier in content for identifier in identifiers), path
    with set_viewport_size(browser, 360, 740):
        browser.get((directory / "report.html").as_uri())
        assert find_overflowing_elements(browser) == browser.get_log("browser") == []
    assert browser.find_element("id", "summary").text == stored["summary"]
