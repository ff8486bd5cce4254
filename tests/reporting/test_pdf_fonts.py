"""East Asian names in the PDF."""

import re
import subprocess
from pathlib import Path

import pytest
from file_helpers import extract_slab, make_slice_datasets, write_dicom_datasets
from pacs_helpers import require_programs

from pneumetry import analyze
from pneumetry.reporting.pdf_fonts import to_font_markup


def test_to_font_markup_escapes_text_and_sets_font_of_east_asian_characters():
    assert re.fullmatch(r'&lt;b&gt; é <font name="[^"]+">王</font>', to_font_markup("<b> é 王"))


@pytest.mark.slow
@require_programs("pdftotext", "pdftoppm")
@pytest.mark.skipif(
    not Path("/usr/share/fonts/truetype/droid").exists(),
    reason="fonts-droid-fallback is not installed",
)
def test_pdf_renders_east_asian_names(phantom, tmp_path):
    def render_first_page(patient_name):
        """Assert that the PDF's text contains `patient_name`, and rasterize its first page."""
        datasets = make_slice_datasets(
            extract_slab(phantom.scan, 26, 27),
            SpecificCharacterSet="ISO_IR 192",
            PatientName=patient_name,
        )
        result = analyze(write_dicom_datasets(tmp_path / "in", datasets))
        pdf_file = result.save(tmp_path / "out", export="pdf", identify=True) / "report.pdf"
        text = subprocess.check_output(["pdftotext", pdf_file, "-"], text=True)
        assert patient_name.replace("^", "") in "".join(text.split())
        return subprocess.check_output(["pdftoppm", "-l", "1", "-r", "60", pdf_file])

    # If glyphs were missing, both names would be rendered as the same boxes.
    assert render_first_page("王^小东") != render_first_page("李^明华")
    assert render_first_page("山田^たろう") != render_first_page("山田^はなこ")
    render_first_page("홍^길동")
