"""The PDF's fonts, with fallback fonts for East Asian scripts."""

import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from xml.sax.saxutils import escape

from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.ttfonts import TTFError, TTFont

#: The names under which `register_pdf_fonts` registers the main fonts.
REGULAR_FONT, BOLD_FONT = "Text", "Bold"
#: The standard CID font for Korean, Japanese and Chinese, and a pattern for its characters. These
#: fonts are not embedded: the PDF viewer has to supply them.
_CID_FONT_PATTERNS = {
    "HYGothic-Medium": "[\u1100-\u11ff\u3130-\u318f\uac00-\ud7af]",
    "HeiseiKakuGo-W5": "[\u3000-\u30ff\uf900-\ufaff\uff00-\uffef]",
    "STSong-Light": "[\u3400-\u9fff]",
}
#: Embeddable fonts for those scripts that come with Windows, macOS and Linux.
_SYSTEM_FONT_FILES = (
    *("msyh.ttc", "msgothic.ttc", "malgun.ttf"),
    *("Arial Unicode.ttf", "/System/Library/Fonts/Supplemental/Arial Unicode.ttf"),
    *("DroidSansFallbackFull.ttf", "wqy-microhei.ttc", "wqy-zenhei.ttc", "NanumGothic.ttf"),
)


@cache
def register_pdf_fonts() -> None:
    """Register Matplotlib's DejaVu Sans, which covers far more names than PDF's base fonts do."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    font_directory = Path(spec.origin).parent / "mpl-data/fonts/ttf"
    pdfmetrics.registerFont(TTFont(REGULAR_FONT, font_directory / "DejaVuSans.ttf"))
    pdfmetrics.registerFont(TTFont(BOLD_FONT, font_directory / "DejaVuSans-Bold.ttf"))


def to_font_markup(text: str) -> str:
    """Escape `text` for a `Paragraph`, and set each East Asian character in a font that has it."""
    markup = escape(text)
    for cid_font_name, pattern in _CID_FONT_PATTERNS.items():
        for character in set(re.findall(pattern, markup)):
            font_name = _select_font(character, cid_font_name)
            markup = markup.replace(character, f'<font name="{font_name}">{character}</font>')
    return markup


def _select_font(character: str, cid_font_name: str) -> str:
    """Register and name the first system font that has `character`, or else the CID font."""
    for font in filter(None, map(_load_system_font, _SYSTEM_FONT_FILES)):
        if ord(character) in font.face.charToGlyph:
            return str(font.fontName)
    pdfmetrics.registerFont(UnicodeCIDFont(cid_font_name))
    return cid_font_name


@cache
def _load_system_font(filename: str) -> TTFont | None:
    """Register and return a font, or return `None` if it is not installed or not embeddable."""
    with suppress(TTFError):
        font = TTFont(Path(filename).stem, filename)
        pdfmetrics.registerFont(font)
        return font
    return None
