import inspect
import re
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
from assertions import assert_input_error
from file_helpers import (
    collect_warning_codes,
    extract_slab,
    reorient_voxel_array,
    replace_axial_voxels,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import pneumetry
from pneumetry import Scan, analyze, correct
from pneumetry.imaging.overlap import compute_overlap_metrics
from pneumetry.synthesis.phantom import make_phantom


def compute_dice(predicted, reference):
    return compute_overlap_metrics(predicted, reference).dice


def test_analyze_matches_reference_masks_of_phantom(phantom, result):
    for side in (1, 2):
        assert compute_dice(result.lungs.axial == side, phantom.lungs.axial == side) > 0.97
    assert compute_dice(result.lesions.axial > 0, phantom.lesions.axial > 0) > 0.85
    assert compute_dice(result.lesions.axial == 2, phantom.lesions.axial == 2) > 0.6
    assert not result.lesions.axial[result.lungs.axial == 0].any()
    assert result.measurements.right.lesion_percent > 2 * result.measurements.left.lesion_percent
    assert (result.severity.extent, result.severity.pattern) == ("CT1", "ground glass dominant")
    assert collect_warning_codes(result) == {"thick_slices", "lobes_estimated"}


def test_analyze_excludes_trachea_stomach_and_table_from_lungs(phantom, result):
    is_other_air = (phantom.lungs.axial == 0) & (phantom.scan.axial < -900)
    assert (result.lungs.axial[is_other_air] > 0).sum() * phantom.scan.grid.voxel_ml < 3


def test_analyze_grades_clear_lungs_as_ct0():
    result = analyze(make_phantom((5, 2.5, 2.5), include_lesions=False).scan)
    assert result.measurements.both.lesion_percent < 0.3
    assert (result.severity.extent, result.severity.pattern) == ("CT0", "none")


@pytest.mark.slow
@settings(max_examples=12)
@given(st.permutations([0, 1, 2]), st.tuples(*[st.booleans()] * 3))
def test_analyze_is_invariant_to_axis_order(phantom, result, axis_order, flips):
    affine = phantom.scan.grid.affine
    reordered = analyze(Scan(*reorient_voxel_array(phantom.scan.hu, affine, axis_order, flips)))
    expected_lungs, _ = reorient_voxel_array(result.lungs.array, affine, axis_order, flips)
    np.testing.assert_array_equal(reordered.lungs.array, expected_lungs)
    assert reordered.scan.sha256 == result.scan.sha256
    actual, expected = asdict(reordered.measurements), asdict(result.measurements)
    for side in ("both", "left", "right"):
        for name in ("volume_ml", "lesion_ml", "gas_ml", "gravity_mean_hu", "zone_lesion_percent"):
            assert actual[side][name] == approx(expected[side][name], rel=1e-9)


@pytest.mark.slow
def test_analyze_is_invariant_to_padding_value(phantom):
    def measure_padded_scan(padding_hu):
        hu = np.pad(phantom.scan.hu, ((20, 20), (30, 30), (0, 0)), constant_values=padding_hu)
        return analyze(Scan(hu, phantom.scan.grid.affine)).measurements

    expected = measure_padded_scan(-1024)
    for padding_hu in (-3024, -2048, -2000, 0):
        assert measure_padded_scan(padding_hu) == expected


def test_analyze_finds_lungs_in_scan_from_neck_to_thigh(phantom, result):
    hu = phantom.scan.axial
    extended = np.concatenate([hu[:1]] * 60 + [hu[8:10]] + [hu[:1]] * 10 + [hu] + [hu[-1:]] * 20)
    both = analyze(replace_axial_voxels(phantom.scan, extended)).measurements.both
    assert both.volume_ml == approx(result.measurements.both.volume_ml, rel=0.015)


def test_analyze_measures_single_slice_without_grading(phantom):
    result = analyze(extract_slab(phantom.scan, 26, 27))
    assert result.measurements.right.lesion_percent > 15
    assert (result.severity.extent, result.severity.pattern) == (None, None)
    assert "partial_coverage" in collect_warning_codes(result)


@pytest.mark.parametrize(("stop_index", "is_graded"), [(30, False), (54, True)])
def test_analyze_warns_of_truncated_lungs(phantom, stop_index, is_graded):
    result = analyze(extract_slab(phantom.scan, 0, stop_index))
    assert "partial_coverage" in collect_warning_codes(result)
    assert (result.severity.extent is not None) == is_graded


def test_analyze_treats_narrow_field_of_view_as_partial(phantom):
    assert not analyze(Scan(phantom.scan.hu[35:110], phantom.scan.grid.affine)).scan.whole_lungs


def test_analyze_measures_view_of_single_lung(phantom):
    result = analyze(replace_axial_voxels(phantom.scan, phantom.scan.axial[:, :, :76]))
    assert result.measurements.left.volume_ml == 0
    assert result.measurements.right.volume_ml > 2000
    assert "one_lung" in collect_warning_codes(result)


def test_analyze_refuses_scan_without_lungs(phantom):
    with assert_input_error("no_lungs"):
        analyze(replace_axial_voxels(phantom.scan, np.repeat(phantom.scan.axial[:1], 30, axis=0)))


def test_analyze_warns_of_implausible_volume_for_wrong_voxel_size(phantom):
    stretched = Scan(phantom.scan.hu, phantom.scan.grid.affine @ np.diag([1, 1, 2.2, 1]))
    assert "implausible_lung_volume" in collect_warning_codes(analyze(stretched))


@pytest.mark.slow
def test_analyze_keeps_and_warns_of_consolidation_at_chest_wall(shared_directory):
    clear = analyze(shared_directory / "clear/lidc-0009.nii.gz")
    hu, lungs = clear.image.axial.copy(), clear.lungs.axial > 0
    is_posterior = lungs & (np.arange(hu.shape[1])[:, None] > np.median(np.nonzero(lungs)[1]))
    hu[is_posterior] = 40
    consolidated = analyze(replace_axial_voxels(clear.image, hu))
    assert (consolidated.lesions.axial[is_posterior] == 2).mean() > 0.8
    assert collect_warning_codes(clear) == set()
    assert "airless_lung_at_wall" in collect_warning_codes(consolidated)


@pytest.mark.slow
def test_analyze_detects_contrast_without_header(shared_directory):
    assert "contrast" in collect_warning_codes(analyze(shared_directory / "clear/lidc-0001.nii.gz"))


def test_analyze_records_density_split_for_threshold_method(phantom):
    result = analyze(phantom.scan, method="threshold", lungs=phantom.lungs)
    assert result.method.pattern_split == "density"
    assert "lesions" not in result.method.models
    overlap = compute_overlap_metrics(result.lesions.axial == 2, phantom.lesions.axial == 2)
    assert overlap.sensitivity > 0.9


@pytest.mark.parametrize(
    ("options", "expected_code"),
    [
        ({"method": "magic"}, "unknown_method"),
        ({"preset": "ards"}, "option_requires_method"),
        ({"method": "threshold", "preset": "flu"}, "unknown_preset"),
        ({"model": "."}, "incomplete_model"),
        ({"significant_consolidation_percent": 0}, "invalid_consolidation_threshold"),
    ],
)
def test_analyze_refuses_invalid_option(phantom, options, expected_code):
    with assert_input_error(expected_code):
        analyze(phantom.scan, **options)


def test_correct_refuses_unknown_layer(result):
    with assert_input_error("unknown_layer"):
        correct(result, vessels=result.lungs)


@pytest.mark.slow
def test_api_reference_names_resolve_and_public_callables_have_examples():
    reference = (Path(__file__).parents[1] / "docs/api.md").read_text("utf-8")
    objects = {name: resolve_name(name) for name in re.findall(r"^::: (\S+)", reference, re.M)}
    assert {f"pneumetry.{name}" for name in pneumetry.__all__} <= objects.keys()
    for name in pneumetry.__all__:
        assert "Examples:" in inspect.getdoc(objects[f"pneumetry.{name}"]), name
