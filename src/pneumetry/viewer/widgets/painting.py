"""Drawing arrays and text with a `QPainter`."""

import numpy as np
from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QColor, QImage, QPainter

_TEXT_BACKGROUND_COLOR = QColor(0, 0, 0, 150)


def to_qimage(pixels: np.ndarray, color_table: list[int] | None = None) -> QImage:
    """Return a view of greyscale, BGR or indexed `pixels`. The array must outlive the image."""
    if pixels.ndim == 3:
        image_format = QImage.Format.Format_BGR888
    elif color_table:
        image_format = QImage.Format.Format_Indexed8
    else:
        image_format = QImage.Format.Format_Grayscale8
    height, width = pixels.shape[:2]
    image = QImage(pixels.data, width, height, pixels.strides[0], image_format)
    if color_table:
        image.setColorTable(color_table)
    return image


def draw_text_with_background(
    painter: QPainter, area: QRectF, alignment: Qt.AlignmentFlag, text: str, color: str = "white"
) -> None:
    """Draw `text` in `area` on a dark rectangle, so that it is legible over any grey level."""
    background = painter.boundingRect(area, alignment, text).adjusted(-3, -1, 3, 1)
    painter.fillRect(background, _TEXT_BACKGROUND_COLOR)
    painter.setPen(QColor(color))
    painter.drawText(area, alignment, text)
