"""The layout and the controls of the HTML report, in a real browser."""

import base64
import subprocess
from functools import partial

import cv2
import numpy as np
import pytest
from file_helpers import (
    IDENTIFYING_VALUES,
    extract_slab,
    find_overflowing_elements,
    make_slice_datasets,
    set_viewport_size,
    write_dicom_datasets,
)
from pacs_helpers import require_programs
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from pneumetry import analyze, load_result
from pneumetry.storage.studies import STUDY_FORMAT

pytestmark = pytest.mark.slow

TIMEOUT_S = 20
CONSOLIDATION_BGR = (0x00, 0x5E, 0xD5)


@pytest.fixture(scope="module")
def result_directory(result, tmp_path_factory):
    return result.save(tmp_path_factory.mktemp("result"))


@pytest.fixture(scope="module")
def twin_directory(phantom, tmp_path_factory):
    result = analyze(phantom.scan, method="twin", lobes=phantom.lobes)
    return result.save(tmp_path_factory.mktemp("twin"))


@pytest.fixture(scope="module")
def case_directory(phantom, tmp_path_factory):
    """The result of a DICOM series, as case "d" of a study."""
    study_directory = tmp_path_factory.mktemp("study")
    STUDY_FORMAT.write_directory(study_directory, lambda _: {})
    scan = write_dicom_datasets(tmp_path_factory.mktemp("in"), make_slice_datasets(phantom.scan))
    return analyze(scan, lobes=phantom.lobes).save(study_directory / "d")


@pytest.fixture
def find_element(browser):
    return partial(browser.find_element, By.CSS_SELECTOR)


def open_report(browser, directory):
    browser.get("about:blank")  # A reload of the same page would keep the state of its controls.
    browser.get((directory / "report.html").as_uri())


def get_frame_index(browser):
    return int(browser.find_element(By.ID, "slider").get_property("value"))


def test_report_shows_numbers_disclaimer_and_embedded_images(
    browser, find_element, result, result_directory
):
    open_report(browser, result_directory)
    regions = (result.measurements.both, result.measurements.right, result.measurements.left)
    expected_percents = [f"{region.lesion_percent:.1f}" for region in regions]
    assert find_element("#headline thead").text.split() == ["Both", "Right", "Left"]
    assert find_element("#headline tbody tr").text.split()[-3:] == expected_percents
    text = find_element("body").text
    assert "Research software" in text
    assert "tumour, oedema, collapse, fibrosis" in text
    assert "5 mm thick" in text
    assert result.scan.sha256[:16] in text
    assert len(browser.find_elements(By.CSS_SELECTOR, "#coronal .view")) == 4
    assert browser.execute_script(
        "return [...document.images].every((image) => image.naturalWidth > 100)"
    )
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []


def test_axial_view_has_radiological_orientation(browser, find_element, result_directory):
    open_report(browser, result_directory)
    png = base64.b64decode(find_element("#axial .overlay").get_attribute("src").partition(",")[2])
    overlay = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR)
    rows, columns = np.nonzero((overlay == CONSOLIDATION_BGR).all(axis=2))
    # The phantom's only consolidation is posterior in its right lung.
    assert columns.mean() < overlay.shape[1] / 2
    assert rows.mean() > overlay.shape[0] / 2
    left_letter = find_element("#axial .left-edge")
    right_letter = find_element("#axial .right-edge")
    assert (left_letter.text, right_letter.text) == ("R", "L")
    assert left_letter.location["x"] < right_letter.location["x"]


def test_first_screen_shows_findings_without_identifiers(browser, find_element, case_directory):
    with set_viewport_size(browser, 1366, 768):
        open_report(browser, case_directory)
        for selector in ("#identity", "#findings", "#diagram", "#key-images"):
            box = find_element(selector).rect
            assert box["y"] + box["height"] <= 768, selector
    assert find_element("#identity").text.startswith("Case: d")
    assert "Worst slice. Image " in find_element("#key-images").text
    assert find_element("#summary").text == load_result(case_directory).summary
    assert not any(identifier in browser.page_source for identifier in IDENTIFYING_VALUES)


def test_report_fits_phone_viewport(browser, twin_directory):
    with set_viewport_size(browser, 360, 740):
        open_report(browser, twin_directory)
        assert find_overflowing_elements(browser) == []


@require_programs("pdftotext")
def test_printed_report_has_two_pages_with_findings_on_first(browser, case_directory, tmp_path):
    open_report(browser, case_directory)
    (tmp_path / "print.pdf").write_bytes(base64.b64decode(browser.print_page()))
    text = subprocess.check_output(["pdftotext", tmp_path / "print.pdf", "-"], text=True)
    pages = text.split("\f")[:-1]
    assert len(pages) == 2
    for expected_text in (
        "Case: d",
        "Lesions involve",
        "Lobar score",
        "5 mm thick",
        "Worst slice",
        "Gas volume",
    ):
        assert expected_text in pages[0]


def test_slice_stack_responds_to_wheel_trackpad_keys_and_touch(
    browser, find_element, result_directory
):
    open_report(browser, result_directory)
    view = find_element("#axial .view")
    initial_index = get_frame_index(browser)
    initial_image_url = find_element("#axial .scan").get_attribute("src")
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", view)

    ActionChains(browser).scroll_from_origin(ScrollOrigin.from_element(view), 0, 120).perform()
    WebDriverWait(browser, TIMEOUT_S).until(lambda _: get_frame_index(browser) != initial_index)
    assert get_frame_index(browser) == initial_index + 1
    assert find_element("#axial .scan").get_attribute("src") != initial_image_url

    trackpad_script = """for (let count = 0; count < 20; count++)
        arguments[0].dispatchEvent(new WheelEvent("wheel", arguments[1]))"""
    browser.execute_script(trackpad_script, view, {"deltaY": 4})
    browser.execute_script(trackpad_script, view, {"deltaY": 1, "deltaX": 30})
    assert get_frame_index(browser) == initial_index + 3

    scroll_y = browser.execute_script("return scrollY")
    ActionChains(browser).send_keys(Keys.ARROW_UP, Keys.ARROW_LEFT).perform()
    find_element("#slider").send_keys(Keys.ARROW_UP)
    assert get_frame_index(browser) == initial_index
    assert browser.execute_script("return scrollY") == scroll_y

    box = browser.execute_script("return arguments[0].getBoundingClientRect().toJSON()", view)
    for event_type, y in (("touchStart", 50), ("touchMove", 75), ("touchMove", 105)):
        points = [{"x": box["x"] + 99, "y": box["y"] + y}]
        browser.execute_cdp_cmd(
            "Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points}
        )
    browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert get_frame_index(browser) == initial_index + 5
    assert browser.execute_script("return scrollY") == scroll_y


def test_profile_click_selects_slice_and_back_navigation_restores_it(
    browser, find_element, result_directory
):
    open_report(browser, result_directory)
    chart = find_element("#profile svg")
    browser.execute_script("arguments[0].scrollIntoView()", find_element("#profile"))
    ActionChains(browser).move_to_element_with_offset(chart, 150, 0).click().perform()
    assert get_frame_index(browser) > 0.7 * int(find_element("#slider").get_attribute("max"))
    chart_center_x = chart.rect["x"] + chart.rect["width"] / 2
    marker_x = find_element("#profile .marker").rect["x"]
    assert marker_x - chart_center_x == pytest.approx(150, abs=8)

    find_element("#overlay-toggle").click()
    browser.get("about:blank")
    browser.back()
    consistency_script = """
        return findElement("#caption").textContent === frames[slider.value].caption
            && document.body.classList.contains("overlay-hidden") !== overlayToggle.checked"""
    WebDriverWait(browser, TIMEOUT_S).until(lambda _: browser.execute_script(consistency_script))


def test_overlay_toggle_hides_masks_but_not_heatmaps(browser, find_element, twin_directory):
    open_report(browser, twin_directory)
    find_element("#overlay-toggle").click()
    assert not find_element("#axial .overlay").is_displayed()
    overlays = browser.find_elements(By.CSS_SELECTOR, "#difference .map .overlay")
    assert overlays
    assert all(overlay.is_displayed() for overlay in overlays)


def test_heatmaps_have_orientation_letters_and_color_bar(browser, find_element, twin_directory):
    open_report(browser, twin_directory)
    views = browser.find_elements(By.CSS_SELECTOR, "#difference .map .view")
    assert [view.text.split() for view in views[::2]] == [list("RLA"), list("RLH"), list("APH")]
    assert find_element("#difference .scale").text.split() == ["0", "600", "HU"]


def test_report_of_single_slice_states_partial_coverage(browser, find_element, phantom, tmp_path):
    open_report(browser, analyze(extract_slab(phantom.scan, 26, 27)).save(tmp_path))
    assert "in the scanned part" in find_element("body").text
    assert browser.get_log("browser") == []
