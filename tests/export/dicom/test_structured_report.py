"""The DICOM measurement report, read back with highdicom."""

import highdicom as hd
from file_helpers import PATIENT_ID
from pytest import approx


def test_measurement_report_is_unverified_and_contains_measurements(export_series):
    result, directory = export_series("plain")
    report = hd.sr.srread(directory / "dicom/sr.dcm")
    assert (report.VerificationFlag, report.PatientID) == ("UNVERIFIED", PATIENT_ID)

    volumes_ml = {
        group.tracking_identifier: group.get_measurements()[0].value
        for group in report.content.get_volumetric_roi_measurement_groups()
    }
    measurements = result.measurements
    assert volumes_ml["Left lung"] == approx(measurements.left.volume_ml, abs=0.01)
    assert volumes_ml["Consolidation"] == approx(measurements.both.consolidation_ml, abs=0.01)

    groups = {
        group.tracking_identifier: group for group in report.content.get_image_measurement_groups()
    }
    focus_size = [measurement.value for measurement in groups["Focus 1"].get_measurements()[:2]]
    assert focus_size == approx([result.foci[0].volume_ml, result.foci[0].long_axis_mm], abs=0.01)
    assert "Gravity band 6" in groups
    texts = [element.value for element in report.iterall() if element.keyword == "TextValue"]
    assert result.summary in texts
