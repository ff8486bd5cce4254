"""The HTML renderer: Jinja templates, and a report as one self-contained page."""

from functools import partial
from pathlib import Path
from typing import Any

from pneumetry.imaging.threads import map_in_threads
from pneumetry.reporting.blocks import ReportSection, SliceStackBlock
from pneumetry.reporting.formatting import DISCLAIMER, REPORT_TITLE, format_number
from pneumetry.reporting.images import SERIES_COLORS, build_color_bar
from pneumetry.reporting.slices import ReportView, SliceRenderer

#: The longest side of an image in the slice stack, and in a gallery.
_STACK_IMAGE_PX, _GALLERY_IMAGE_PX = 512, 400


def render_html_page(template_name: str, **values: Any) -> str:
    """Render a file of `templates/` with `values`.

    Every value is escaped, and an undefined name or attribute raises `jinja2.UndefinedError`.
    """
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = format_number
    environment.globals.update(series_colors=SERIES_COLORS, disclaimer=DISCLAIMER)
    return environment.get_template(template_name).render(**values)


def render_html_report(
    renderer: SliceRenderer,
    sections: list[ReportSection],
    identity: dict[str, str],
    title: str = REPORT_TITLE,
) -> str:
    """Return `sections` as a page with embedded images. `identity` is printed beside `title`."""

    def render_frame(view: ReportView) -> dict[str, Any]:
        image = renderer.render_view(view, _STACK_IMAGE_PX)
        return {
            "scan_data_url": image.scan_data_url,
            "overlay_data_url": image.overlay_data_url,
            "edge_letters": image.edge_letters,
            "caption": view.caption,
            "slice_index": view.plane.index,
        }

    blocks = (block for section in sections for block in section.blocks)
    stack_views = next((block.views for block in blocks if isinstance(block, SliceStackBlock)), [])
    lung_slices = renderer.lung_box[0]
    return render_html_page(
        "report.html",
        title=title,
        identity=identity,
        sections=sections,
        frames=map_in_threads(render_frame, stack_views),
        apex_index=lung_slices.stop - 1,
        base_index=lung_slices.start,
        render_view=partial(renderer.render_view, longest_px=_GALLERY_IMAGE_PX),
        build_color_bar=build_color_bar,
    )
