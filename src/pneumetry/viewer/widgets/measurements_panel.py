"""The side panel of measurements, grades and warnings, which follows each edit."""

import numpy as np
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QTabWidget, QVBoxLayout, QWidget

from pneumetry.editing.document import ResultDocument
from pneumetry.editing.label_volume import EditableLabelVolume
from pneumetry.imaging.structures import LESIONS
from pneumetry.measure.layers import FULLY_MEASURED_LAYERS
from pneumetry.measure.regions import RegionMetrics
from pneumetry.measure.severity import Severity, compute_severity
from pneumetry.reporting.formatting import (
    AERATION_LABELS,
    LOBE_DISPLAY_ORDER,
    PRIMARY_MEASUREMENTS,
    SIDE_COLUMNS,
    format_involvement,
    format_number,
)
from pneumetry.reporting.images import AERATION_COLORS, SERIES_COLORS
from pneumetry.results.record import Record
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.widgets.common import create_column_widget, create_text_label, populate_layout
from pneumetry.viewer.widgets.findings import FociListWidget, RunAfterSaving, SummaryPanel
from pneumetry.viewer.widgets.slice_profile import SliceProfileChart
from pneumetry.viewer.widgets.text_table import TextTableWidget
from pneumetry.viewer.widgets.theme import WARNING_STYLE

_SCAN_FIELDS = (
    "lesion_percent",
    *(f"{pattern.name}_percent" for pattern in LESIONS.structures),
    "lesion_mean_hu",
    "volume_ml",
    "gas_ml",
    "tissue_g",
)
_SLICE_FIELDS = ("lesion_percent", "lesion_mean_hu")
_SIDE_TITLES = [side.capitalize() for side in SIDE_COLUMNS]
_TAB_PADDING_PX = 4


class RegionTable(TextTableWidget):
    """A row for each of `fields` of `RegionMetrics`, and a column for each side."""

    def __init__(self, title: str, fields: tuple[str, ...]) -> None:
        row_colors = {}
        for field in fields:
            name, unit, _ = PRIMARY_MEASUREMENTS[field]
            row_name = f"{name.replace('Mean lesion', 'Lesion')} ({unit})"
            row_colors[row_name] = SERIES_COLORS.get(field.removesuffix("_percent"))
        super().__init__(title, _SIDE_TITLES, row_colors)
        self._fields = fields

    def show_metrics(self, regions: list[RegionMetrics]) -> None:
        """Display the metrics of each of `SIDE_COLUMNS`."""
        rows = []
        for field in self._fields:
            _, _, decimals = PRIMARY_MEASUREMENTS[field]
            rows.append([format_number(getattr(region, field), decimals) for region in regions])
        self.set_cell_texts(rows)


class MeasurementsPanel(QWidget):
    """Volumes and percentages come from the label volume, and the rest from the saved record."""

    def __init__(self, session: ViewerSession, run_after_saving: RunAfterSaving) -> None:
        super().__init__()
        self.session = session
        self.headline_label = create_text_label(style_sheet="font-size: 24px")
        self.severity_label = create_text_label()
        #: The volumes of the layers that have no table, such as the pleura.
        self.other_volumes_label = create_text_label()
        self.warnings_label = create_text_label(style_sheet=WARNING_STYLE)
        self.slice_profile = SliceProfileChart(session)
        self.summary_panel = SummaryPanel(session, run_after_saving)
        self.foci_list = FociListWidget(session)
        self.scan_table = RegionTable("This scan", _SCAN_FIELDS)
        self.slice_table = RegionTable("This slice", _SLICE_FIELDS)
        lobe_colors = {lobe.title.removesuffix(" lobe"): lobe.color for lobe in LOBE_DISPLAY_ORDER}
        self.lobe_table = TextTableWidget(
            "Lobe", ["mL", "%", "Score"], {**lobe_colors, "Lobar score, of 25": None}
        )
        aeration_names = (label.partition(",")[0] for label in AERATION_LABELS.values())
        self.aeration_table = TextTableWidget(
            "Aeration (%)", _SIDE_TITLES, dict(zip(aeration_names, AERATION_COLORS, strict=True))
        )
        self.tabs = self._create_tabs()
        populate_layout(
            QVBoxLayout(self),
            self.headline_label,
            self.severity_label,
            self.other_volumes_label,
            self.tabs,
            self.slice_profile,
            self.warnings_label,
            self.summary_panel,
        )
        session.cursor_moved.connect(self._refresh_slice_table)
        for signal in (session.content_changed, session.labels_changed, session.state_changed):
            signal.connect(self._refresh_measurements)

    def _create_tabs(self) -> QTabWidget:
        tabs = QTabWidget(documentMode=True)
        tabs.tabBar().setFocusPolicy(Qt.FocusPolicy.NoFocus)
        lung_page = create_column_widget(self.scan_table, self.slice_table)
        tabs.addTab(lung_page, "Lungs")
        tabs.addTab(self.lobe_table, "Lobes")
        tabs.addTab(self.aeration_table, "Aeration")
        tabs.addTab(self.foci_list, "Foci")
        content_height = lung_page.sizeHint().height() + tabs.tabBar().sizeHint().height()
        tabs.setFixedHeight(content_height + _TAB_PADDING_PX)
        return tabs

    def _refresh_slice_table(self) -> None:
        if document := self.session.document:
            slice_index = int(self.session.cursor[0])
            self.slice_table.show_metrics(_measure_sides(document.label_volume, slice_index))

    def _refresh_measurements(self) -> None:
        if (document := self.session.document) is None:
            return
        record = document.record
        label_volume = document.label_volume
        regions = _measure_sides(label_volume, None)
        self.scan_table.show_metrics(regions)
        self._refresh_slice_table()
        self._refresh_grades(document)
        self._refresh_aeration_table(record, regions)
        for label, text in (
            (self.other_volumes_label, _describe_other_volumes(label_volume)),
            (self.warnings_label, "\n\n".join(warning.message for warning in record.warnings)),
        ):
            label.setText(text)
            label.setVisible(bool(text))

    def _refresh_grades(self, document: ResultDocument) -> None:
        """Show the headline, the grades and the lobe table."""
        both = document.label_volume.compute_region_metrics("both")
        lobes = document.label_volume.compute_lobe_metrics()
        severity = document.record.severity
        lobe_scores = severity.lobe_scores or {}
        if document.has_unsaved_edits:
            severity = _compute_severity_without_foci(document.record, both, lobes)
            # A score of 0 for a lobe that has lesions depends on the foci, which saving computes.
            lobe_scores = {
                name: score
                for name, score in (severity.lobe_scores or {}).items()
                if score or not lobes[name].lesion_percent
            }
        has_all_scores = len(lobe_scores) == len(LOBE_DISPLAY_ORDER)
        lobar_score = sum(lobe_scores.values()) if has_all_scores else None
        self._refresh_lobe_table(lobes, lobe_scores, lobar_score)

        if not severity.extent:
            lines = ["in the scanned part"]
        elif document.has_unsaved_edits and severity.extent == "CT0" and both.lesion_ml:
            lines = ["graded when saved"]  # This too depends on the foci.
        else:
            lines = [f"{severity.extent}, {severity.pattern}"]
        if lobar_score is not None:
            lines.append(f"Lobar score: {lobar_score} of 25")
        if not document.has_unsaved_edits:
            _, *details = format_involvement(document.record).items()  # The first is the headline.
            lines += [f"{name}: {value}" for name, value in details]
        self.headline_label.setText(f"{format_number(both.lesion_percent, 1)}% involved")
        self.severity_label.setText("\n".join(lines))

    def _refresh_lobe_table(
        self, lobes: dict[str, RegionMetrics], lobe_scores: dict[str, int], lobar_score: int | None
    ) -> None:
        self.tabs.setTabEnabled(self.tabs.indexOf(self.lobe_table), bool(lobes))
        if not lobes:
            return
        rows = [
            [
                format_number(lobes[lobe.name].volume_ml),
                format_number(lobes[lobe.name].lesion_percent, 1),
                format_number(lobe_scores.get(lobe.name)),
            ]
            for lobe in LOBE_DISPLAY_ORDER
        ]
        self.lobe_table.set_cell_texts([*rows, ["", "", format_number(lobar_score)]])

    def _refresh_aeration_table(self, record: Record, regions: list[RegionMetrics]) -> None:
        """Show the saved aeration, unless the lung volumes of `regions` have changed since."""
        saved_regions = [getattr(record.measurements, side) for side in SIDE_COLUMNS]
        is_current = np.allclose(
            [region.volume_ml for region in saved_regions], [region.volume_ml for region in regions]
        )
        rows = [
            [
                format_number(region.aeration[name].percent, 1) if is_current else "save"
                for region in saved_regions
            ]
            for name in AERATION_LABELS
        ]
        self.aeration_table.set_cell_texts(rows)


def _measure_sides(
    label_volume: EditableLabelVolume, slice_index: int | None
) -> list[RegionMetrics]:
    return [label_volume.compute_region_metrics(side, slice_index) for side in SIDE_COLUMNS]


def _compute_severity_without_foci(
    record: Record, both: RegionMetrics, lobes: dict[str, RegionMetrics]
) -> Severity:
    """Return a lower bound on the grades of edited masks, with the settings of `record`."""
    scored_names = record.severity.lobe_scores or {}
    scored_lobes = {name: metrics for name, metrics in lobes.items() if name in scored_names}
    return compute_severity(
        both,
        scored_lobes,
        foci=[],
        has_whole_lungs=record.scan.whole_lungs,
        significant_consolidation_percent=record.severity.significant_consolidation_percent,
    )


def _describe_other_volumes(label_volume: EditableLabelVolume) -> str:
    descriptions = []
    for kind in label_volume.encoding.kinds:
        if kind not in FULLY_MEASURED_LAYERS:
            volumes_ml = label_volume.compute_structure_volumes_ml(kind)
            descriptions += [
                f"{structure.title}: {format_number(volumes_ml[structure.name])} mL"
                for structure in kind.structures
            ]
    return ", ".join(descriptions)
