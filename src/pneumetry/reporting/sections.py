"""The composition of a result's report, as a list of sections that every renderer shares."""

from collections.abc import Iterator
from dataclasses import replace

from pneumetry.imaging.metadata import is_lateral_position
from pneumetry.imaging.structures import LESIONS, SCALAR_MAP_KINDS
from pneumetry.measure.foci import Focus
from pneumetry.measure.regions import Region
from pneumetry.reporting import formatting, tables
from pneumetry.reporting.blocks import (
    PAGE_COLUMN_COUNT,
    CardsBlock,
    DiagramBlock,
    GalleryBlock,
    KeyValueBlock,
    NoteBlock,
    PlotBlock,
    ReportBlock,
    ReportSection,
    SliceStackBlock,
    SummaryBlock,
    WarningsBlock,
)
from pneumetry.reporting.charts import build_histogram_chart, build_profile_chart
from pneumetry.reporting.formatting import format_number, format_slice_label
from pneumetry.reporting.images import AERATION_COLORS
from pneumetry.reporting.lobe_diagram import build_lobe_shapes
from pneumetry.reporting.slices import (
    AXIAL_AXIS,
    CORONAL_AXIS,
    DEFAULT_CORONAL_DEPTH,
    ReportView,
    SlicePlane,
    SliceRenderer,
)
from pneumetry.results.record import Record
from pneumetry.results.result_data import ResultData
from pneumetry.results.summary import describe_focus_location

#: More slices would make the page too large to send by email.
_MAX_STACK_SLICE_COUNT = 64
_MAX_FOCUS_COUNT = 10
#: The volume of a smaller focus is given with one decimal.
_SMALL_FOCUS_ML = 10
#: Fractions of the lungs' extent from front to back.
_CORONAL_DEPTHS = (0.3, 0.5, 0.7, 0.85)
_DIAGRAM_COLUMN_SPAN = 2
_MAP_GALLERY_COLUMN_COUNT = 3
_PATTERN_LABELS = {pattern.name: pattern.title.lower() for pattern in LESIONS.structures}


def build_report_sections(renderer: SliceRenderer) -> list[ReportSection]:
    """Return every section of the report of `renderer.result`. No image is rendered yet."""
    result = renderer.result
    return [
        *_iter_finding_sections(result),
        _build_key_image_section(renderer),
        *_iter_measurement_sections(result),
        *_iter_slice_sections(renderer),
        *_iter_focus_sections(result),
        *_iter_chart_sections(renderer),
        *_iter_aeration_sections(renderer),
        *_iter_gravity_band_sections(result),
        *_iter_scalar_map_sections(renderer),
        *_iter_twin_sections(result),
        build_provenance_section(formatting.format_provenance(result)),
    ]


def build_primary_sections(record: Record) -> list[ReportSection]:
    """Return the sections that the terminal shows, which require no voxels."""
    return [*_iter_finding_sections(record), *_iter_measurement_sections(record)]


def build_findings_section(
    summary: str, cards: dict[str, str], warnings: list[str]
) -> ReportSection:
    """Return the section that opens every report."""
    blocks: list[ReportBlock] = [SummaryBlock(summary), CardsBlock(cards), WarningsBlock(warnings)]
    return ReportSection("findings", "", blocks, PAGE_COLUMN_COUNT, is_primary=True)


def build_provenance_section(lines: list[tuple[str, str]]) -> ReportSection:
    """Return the section that closes every report."""
    return ReportSection("provenance", "Provenance", [KeyValueBlock(lines)], PAGE_COLUMN_COUNT)


def _iter_finding_sections(record: Record) -> Iterator[ReportSection]:
    """Yield the summary and any lobe diagram. With the key images, they fill the first screen."""
    cards = formatting.format_involvement(record) | formatting.format_grades(record)
    yield build_findings_section(record.summary, cards, formatting.format_warnings(record))
    if shapes := build_lobe_shapes(record):
        note = NoteBlock("Each lobe's involvement, shaded by its score.")
        yield ReportSection(
            "diagram", "", [DiagramBlock(shapes), note], _DIAGRAM_COLUMN_SPAN, is_primary=True
        )


def _build_key_image_section(renderer: SliceRenderer) -> ReportSection:
    result = renderer.result
    title = "Worst slice" if result.measurements.both.lesion_ml else "Middle slice"
    axial_view = renderer.build_axial_view(renderer.key_slice_index)
    views = [replace(axial_view, caption=f"{title}. {axial_view.caption}")]
    views += [
        ReportView(plane, "Coronal view")
        for plane in renderer.find_peak_planes(result.lesions.axial)
        if plane.axis == CORONAL_AXIS
    ]
    gallery = GalleryBlock(views, column_count=2, legend=renderer.legend)
    column_span = PAGE_COLUMN_COUNT - (_DIAGRAM_COLUMN_SPAN if build_lobe_shapes(result) else 0)
    return ReportSection("key-images", "", [gallery], column_span, is_primary=True)


def _iter_measurement_sections(record: Record) -> Iterator[ReportSection]:
    yield ReportSection(
        "headline",
        f"Measurements{formatting.format_coverage_suffix(record)}",
        [tables.build_measurement_table(record), NoteBlock(formatting.format_grading_note(record))],
        is_primary=True,
    )
    blocks: list[ReportBlock] = []
    if record.lobes:
        blocks.append(tables.build_lobe_table(record.lobes, record.severity.lobe_scores or {}))
    if record.distribution:
        blocks.append(tables.build_distribution_table(record.distribution))
    if record.scan.whole_lungs:
        blocks.append(tables.build_zone_table(record.measurements))
    yield ReportSection("regions", "Where the lesions lie", blocks, is_primary=True)


def _iter_slice_sections(renderer: SliceRenderer) -> Iterator[ReportSection]:
    """Yield the axial stack and the coronal views, which appear on screen only."""
    slice_indices = renderer.select_axial_indices(_MAX_STACK_SLICE_COUNT)
    stack = SliceStackBlock(
        views=[renderer.build_axial_view(slice_index) for slice_index in slice_indices],
        initial_index=slice_indices.index(renderer.key_slice_index),
        legend=renderer.legend,
    )
    yield ReportSection("axial", "Axial slices", [stack])
    if planes := renderer.select_coronal_planes(*_CORONAL_DEPTHS):
        views = [ReportView(plane, "") for plane in planes]
        gallery = GalleryBlock(views, column_count=2, is_printable=False)
        yield ReportSection("coronal", "Coronal views, front to back", [gallery])


def _iter_focus_sections(result: ResultData) -> Iterator[ReportSection]:
    if not result.foci:
        return
    views = [
        _build_focus_view(result, focus, rank)
        for rank, focus in enumerate(result.foci[:_MAX_FOCUS_COUNT], 1)
    ]
    blocks: list[ReportBlock] = [GalleryBlock(views, column_count=5)]
    if omitted_foci := result.foci[_MAX_FOCUS_COUNT:]:
        total_ml = format_number(sum(focus.volume_ml for focus in omitted_foci), 1)
        note = f"result.json lists {len(omitted_foci)} more, of {total_ml} mL in all."
        blocks.append(NoteBlock(note))
    yield ReportSection("foci", "Foci, largest first", blocks, PAGE_COLUMN_COUNT)


def _build_focus_view(result: ResultData, focus: Focus, rank: int) -> ReportView:
    slice_index = focus.voxel[0]
    volume_ml = format_number(focus.volume_ml, 1 if focus.volume_ml < _SMALL_FOCUS_ML else 0)
    caption = (
        f"{rank}. {volume_ml} mL, {format_number(focus.long_axis_mm)} mm, "
        f"{describe_focus_location(focus)}, {_PATTERN_LABELS[focus.pattern]}. "
        f"{format_slice_label(result.slices[slice_index])}"
    )
    return ReportView(SlicePlane(AXIAL_AXIS, slice_index), caption, focus=focus)


def _iter_chart_sections(renderer: SliceRenderer) -> Iterator[ReportSection]:
    lung_slices = renderer.result.slices[renderer.lung_box[0]][::-1]
    if len(lung_slices) > 1:
        x_label = f"{'Slice' if lung_slices[0].image_number is None else 'Image'}, head to foot"
        plot = PlotBlock(build_profile_chart(lung_slices), x_label, "Involvement (%)")
        yield ReportSection("profile", "Involvement by slice", [plot])
    measurements = renderer.result.measurements
    histogram = _build_histogram_plot(right=measurements.right, left=measurements.left)
    yield ReportSection("histogram", "Density histogram", [histogram])


def _build_histogram_plot(**regions: Region) -> PlotBlock:
    return PlotBlock(build_histogram_chart(**regions), "HU", "Volume (mL per 10 HU)")


def _iter_aeration_sections(renderer: SliceRenderer) -> Iterator[ReportSection]:
    result = renderer.result
    yield ReportSection("aeration", "Aeration", [tables.build_aeration_table(result.measurements)])
    axial_plane = SlicePlane(AXIAL_AXIS, renderer.key_slice_index)
    axial_caption = format_slice_label(result.slices[axial_plane.index])
    views = [ReportView(axial_plane, axial_caption, has_aeration_overlay=True)]
    views += [
        ReportView(plane, "Coronal view", has_aeration_overlay=True)
        for plane in renderer.select_coronal_planes(DEFAULT_CORONAL_DEPTH)
    ]
    legend = dict(zip(formatting.AERATION_LABELS.values(), AERATION_COLORS, strict=True))
    gallery = GalleryBlock(views, column_count=2, legend=legend)
    yield ReportSection("aeration-map", "Aeration map", [gallery])


def _iter_gravity_band_sections(record: Record) -> Iterator[ReportSection]:
    both = record.measurements.both
    if not both.bands:
        return
    position: str = record.scan.position
    if is_lateral_position(record.scan.position):
        labels = formatting.format_band_labels("right", "left")
    else:
        labels = formatting.format_band_labels()
    if position == "unknown":
        position = "position unknown, taken as supine"
    bands = dict(zip(labels, both.bands, strict=True))
    note = NoteBlock(
        "Pressure is the weight of the lung in the bands above. Beneath them all it is "
        f"{format_number(both.superimposed_pressure_cmh2o, 1)} cmH2O."
    )
    yield ReportSection(
        "bands", f"Gravity bands ({position})", [tables.build_band_table(bands), note]
    )
    yield ReportSection(
        "band-aeration", "Aeration of each band (%)", [tables.build_band_aeration_table(bands)]
    )


def _iter_scalar_map_sections(renderer: SliceRenderer) -> Iterator[ReportSection]:
    """Yield each heat map in three planes. If the result has a generated scan, show both scans."""
    kinds = [kind for name, kind in SCALAR_MAP_KINDS.items() if name in renderer.volumes]
    scan_kinds = [kind for kind in kinds if kind.window is None]
    for heatmap_kind in (kind for kind in kinds if kind.window):
        views = []
        for plane in renderer.find_peak_planes(renderer.volumes[heatmap_kind.name]):
            plane_name = plane.orientation.lower()
            if scan_kinds:
                views.append(ReportView(plane, f"Scan, {plane_name}", is_scan_only=True))
            views += [
                ReportView(plane, f"{kind.title}, {plane_name}", scalar_map=kind)
                for kind in (*scan_kinds, heatmap_kind)
            ]
        if len(views) > _MAP_GALLERY_COLUMN_COUNT:  # A printed page has space for one row.
            views = [replace(view, is_printable=view.plane.axis == CORONAL_AXIS) for view in views]
        gallery = GalleryBlock(views, _MAP_GALLERY_COLUMN_COUNT, color_scale=heatmap_kind)
        notes = [NoteBlock(f"{kind.caption}.") for kind in scan_kinds]
        yield ReportSection(
            heatmap_kind.name, heatmap_kind.caption, [gallery, *notes], PAGE_COLUMN_COUNT
        )


def _iter_twin_sections(record: Record) -> Iterator[ReportSection]:
    if record.twin is None:
        return
    scan = record.measurements.both
    twin = record.twin.measurements.both
    histogram = _build_histogram_plot(scan=scan, twin=twin)
    yield ReportSection("twin-histogram", "Density of the scan and its twin", [histogram])
    table = tables.build_twin_table(scan, twin)
    yield ReportSection("twin", "The scan and its healthy twin", [table])
