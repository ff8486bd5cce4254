"""The PDF's vector graphics: line charts and the lobe diagram. Lengths are in points."""

from reportlab.graphics.shapes import Drawing, Line, Polygon, PolyLine, String
from reportlab.lib.colors import Color, HexColor

from pneumetry.reporting.charts import CHART_HEIGHT, CHART_WIDTH, LineChart
from pneumetry.reporting.images import SERIES_COLORS
from pneumetry.reporting.lobe_diagram import DIAGRAM_HEIGHT, DIAGRAM_WIDTH, LobeShape
from pneumetry.reporting.pdf_fonts import BOLD_FONT, REGULAR_FONT

NOTE_COLOR = HexColor("#566070")
RULE_COLOR = HexColor("#d5dae1")
RULE_WIDTH = 0.4
#: The position of the letter "R", in the diagram's coordinates. "L" is opposite.
_SIDE_LETTER_X, _SIDE_LETTER_Y = 12, 24
#: The space around the plot area of a chart.
_CHART_LEFT_MARGIN = 26
_CHART_RIGHT_MARGIN = 10
_CHART_VERTICAL_MARGIN = 14
_LEGEND_ENTRY_WIDTH = 30
_DASH_PATTERN = [3, 1.5]


def draw_lobe_diagram(shapes: list[LobeShape], max_width: float, max_height: float) -> Drawing:
    """Return the largest drawing of `shapes` that fits `max_width` and `max_height`."""
    scale = min(max_width / DIAGRAM_WIDTH, max_height / DIAGRAM_HEIGHT)
    drawing = Drawing(DIAGRAM_WIDTH * scale, DIAGRAM_HEIGHT * scale)

    def to_drawing_point(x: float, y: float) -> tuple[float, float]:
        return x * scale, (DIAGRAM_HEIGHT - y) * scale

    def add_label(x: float, y: float, text: str, color: Color) -> None:
        x, y = to_drawing_point(x, y)
        drawing.add(
            String(x, y, text, fontName=BOLD_FONT, fontSize=8, fillColor=color, textAnchor="middle")
        )

    for shape in shapes:
        coordinates = [value for point in shape.points for value in to_drawing_point(*point)]
        fill_color = HexColor(shape.fill_color)
        drawing.add(
            Polygon(coordinates, fillColor=fill_color, strokeColor=NOTE_COLOR, strokeWidth=0.6)
        )
        add_label(*shape.label_position, shape.label, HexColor(shape.label_color))
    add_label(_SIDE_LETTER_X, _SIDE_LETTER_Y, "R", NOTE_COLOR)
    add_label(DIAGRAM_WIDTH - _SIDE_LETTER_X, _SIDE_LETTER_Y, "L", NOTE_COLOR)
    return drawing


def draw_line_chart(chart: LineChart, width: float) -> Drawing:
    """Return a drawing of `chart` that is `width` wide. Every line but the first is dashed."""
    scale = (width - (_CHART_LEFT_MARGIN + _CHART_RIGHT_MARGIN)) / CHART_WIDTH
    drawing = Drawing(width, CHART_HEIGHT * scale + 2 * _CHART_VERTICAL_MARGIN)

    def to_drawing_point(x: float, y: float) -> tuple[float, float]:
        return _CHART_LEFT_MARGIN + x * scale, _CHART_VERTICAL_MARGIN + (CHART_HEIGHT - y) * scale

    def add_label(x: float, y: float, text: str, anchor: str, color: Color = NOTE_COLOR) -> None:
        drawing.add(
            String(
                x, y, text, fontName=REGULAR_FONT, fontSize=6.5, fillColor=color, textAnchor=anchor
            )
        )

    for tick_y, label in chart.y_ticks:
        left, y = to_drawing_point(0, tick_y)
        right, _ = to_drawing_point(CHART_WIDTH, tick_y)
        drawing.add(Line(left, y, right, y, strokeColor=RULE_COLOR, strokeWidth=RULE_WIDTH))
        add_label(left - 3, y - 2, label, "end")
    for tick_x, label in chart.x_ticks:
        x, _ = to_drawing_point(tick_x, 0)
        add_label(x, 4, label, "middle")
    left, top = to_drawing_point(0, 0)
    for line_index, (name, points) in enumerate(chart.lines):
        color = HexColor(SERIES_COLORS[name])
        dash_pattern = _DASH_PATTERN if line_index else None
        drawing_points = [to_drawing_point(*point) for point in points]
        drawing.add(PolyLine(drawing_points, strokeColor=color, strokeDashArray=dash_pattern))
        label = f"{name.capitalize()} (dashed)" if dash_pattern else name.capitalize()
        add_label(left + _LEGEND_ENTRY_WIDTH * line_index, top + 5, label, "start", color)
    return drawing
