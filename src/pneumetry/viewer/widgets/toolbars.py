"""The main toolbar, for files and display, and the correction toolbar below it."""

from collections.abc import Mapping
from functools import partial
from typing import TypeVar

from PySide6.QtCore import QSignalBlocker, Qt
from PySide6.QtGui import QAction, QShortcut
from PySide6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QMenu,
    QSlider,
    QSpinBox,
    QToolBar,
    QToolButton,
    QWidget,
)

from pneumetry.editing.brush_tools import ANY_LESION_LABEL
from pneumetry.pipeline.configuration import METHOD_TITLES
from pneumetry.viewer.file_controller import FileController
from pneumetry.viewer.model.display import MASKS_OVERLAY, get_overlay_choices
from pneumetry.viewer.model.mouse_tools import MOUSE_TOOLS
from pneumetry.viewer.session import ViewerSession
from pneumetry.viewer.widgets.common import create_color_icon

WidgetT = TypeVar("WidgetT", bound=QWidget)

_SLAB_LIMITS_MM = (2, 60)
_OPACITY_LIMITS_PERCENT = (5, 100)
_OPACITY_SLIDER_WIDTH_PX = 60
_BRUSH_RADIUS_LIMITS_MM = (1, 40)
_HU_LIMITS = (-1024, 3071)
_INITIAL_RANGE_HU = (-750, 100)
_MAX_VISIBLE_LABEL_COUNT = 20


class _BaseToolBar(QToolBar):
    """A fixed toolbar of named `actions` and input controls."""

    def __init__(self, session: ViewerSession, actions: Mapping[str, QAction]) -> None:
        super().__init__()
        self.session = session
        self._actions = actions
        self.setMovable(False)
        self.toggleViewAction().setVisible(False)

    def _add_named_actions(self, *names: str) -> None:
        self.addActions([self._actions[name] for name in names])

    def _add_control(self, widget: WidgetT, tooltip: str) -> WidgetT:
        """Append and return `widget`. Only a spin box takes the keyboard focus from the views."""
        is_text_input = isinstance(widget, QSpinBox)
        policy = Qt.FocusPolicy.ClickFocus if is_text_input else Qt.FocusPolicy.NoFocus
        widget.setFocusPolicy(policy)
        widget.setToolTip(tooltip)
        self.addWidget(widget)
        return widget

    def _add_spin_box(
        self, limits: tuple[int, int], value: int, tooltip: str, suffix: str = ""
    ) -> QSpinBox:
        spin_box = QSpinBox(suffix=suffix)
        spin_box.setRange(*limits)
        spin_box.setValue(value)
        return self._add_control(spin_box, tooltip)

    def _add_resizing_combo_box(self, tooltip: str) -> QComboBox:
        combo_box = QComboBox()
        combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
        return self._add_control(combo_box, tooltip)


class MainToolBar(_BaseToolBar):
    """Opening, analyzing and saving, and the controls of the session's display settings."""

    def __init__(
        self,
        session: ViewerSession,
        file_controller: FileController,
        actions: Mapping[str, QAction],
    ) -> None:
        super().__init__(session, actions)
        self._file_controller = file_controller
        self._add_named_actions("open_directory")
        self.addSeparator()
        self.method_combo_box = self._add_control(QComboBox(), "How to find lesions")
        _set_combo_box_items(self.method_combo_box, METHOD_TITLES)
        self._add_named_actions("analyze")
        self.addSeparator()
        self._add_named_actions("save", "open_report", "export_pdf")
        self.addSeparator()
        self._add_named_actions("lung_window", "mediastinum_window", "max_slab", "min_slab")
        self.slab_thickness_input = self._add_spin_box(
            _SLAB_LIMITS_MM, session.display.slab_mm, "The slab's thickness", " mm"
        )
        self.addSeparator()
        self._add_named_actions(*_list_tool_names(is_editing_tool=False))
        self.addSeparator()
        self._add_named_actions("toggle_overlay", "toggle_fill")
        self.opacity_slider = self._add_control(QSlider(Qt.Orientation.Horizontal), "Opacity")
        self.opacity_slider.setRange(*_OPACITY_LIMITS_PERCENT)
        self.opacity_slider.setFixedWidth(_OPACITY_SLIDER_WIDTH_PX)
        self.opacity_slider.setValue(round(100 * session.display.opacity))
        self.overlay_combo_box = self._add_resizing_combo_box("What to lay over the scan")

        self.method_combo_box.currentIndexChanged.connect(self._select_method)
        self.slab_thickness_input.valueChanged.connect(
            lambda thickness_mm: session.update_display(slab_mm=thickness_mm)
        )
        self.opacity_slider.valueChanged.connect(
            lambda percent: session.update_display(opacity=percent / 100)
        )
        self.overlay_combo_box.activated.connect(self._select_overlay)
        for signal in (session.content_changed, session.display_changed):
            signal.connect(self._refresh_controls)
        self._refresh_controls()

    def _select_method(self) -> None:
        self._file_controller.method = self.method_combo_box.currentData()

    def _select_overlay(self) -> None:
        overlay_name = self.overlay_combo_box.currentData()
        self.session.update_display(overlay_name=overlay_name, is_overlay_visible=True)

    def _refresh_controls(self) -> None:
        session = self.session
        self.slab_thickness_input.setEnabled(session.display.slab_mode is not None)
        combo_box = self.overlay_combo_box
        _set_combo_box_items(combo_box, get_overlay_choices(session.labeled_scan))
        combo_box.setCurrentIndex(combo_box.findData(session.display.overlay_name))
        combo_box.setEnabled(combo_box.count() > 1 and not session.is_blind)


class CorrectionToolBar(_BaseToolBar):
    """The editing tools, and the controls of the session's brush."""

    def __init__(
        self, session: ViewerSession, actions: Mapping[str, QAction], repair_menu: QMenu
    ) -> None:
        super().__init__(session, actions)
        self._add_named_actions(*_list_tool_names(is_editing_tool=True), "interpolate")
        self.addSeparator()
        self.label_combo_box = self._add_resizing_combo_box("What the tools act on")
        self.label_combo_box.setMaxVisibleItems(_MAX_VISIBLE_LABEL_COUNT)
        self.radius_input = self._add_spin_box(
            _BRUSH_RADIUS_LIMITS_MM, round(session.brush.radius_mm), "Radius ([ and ])", " mm"
        )
        self.brush_3d_checkbox = self._add_control(
            QCheckBox("3D"), "The brush is a ball, and a loop goes through every slice"
        )
        self.hu_range_checkbox = self._add_control(
            QCheckBox("Only HU"), "Change only voxels within this range"
        )
        self.hu_range_inputs = [
            self._add_spin_box(_HU_LIMITS, hu, "HU") for hu in _INITIAL_RANGE_HU
        ]
        self.addSeparator()
        self.repair_button = self._add_control(QToolButton(), "Fill gaps along the chest wall")
        self.repair_button.setText(f"{repair_menu.title()}  ")  # The spaces clear the menu's arrow.
        self.repair_button.setMenu(repair_menu)
        self.repair_button.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
        self.addSeparator()
        self._add_named_actions("undo", "redo")

        for signal in (
            self.label_combo_box.currentIndexChanged,
            self.radius_input.valueChanged,
            self.brush_3d_checkbox.toggled,
            self.hu_range_checkbox.toggled,
            *(hu_input.valueChanged for hu_input in self.hu_range_inputs),
        ):
            signal.connect(self._update_brush)
        self.label_combo_box.currentIndexChanged.connect(self._show_brush_layer)
        for key, step in (("[", -1), ("]", 1)):
            QShortcut(key, self, partial(self.radius_input.stepBy, step))
        session.content_changed.connect(self._refresh_label_choices)
        self._refresh_label_choices()

    def _refresh_label_choices(self) -> None:
        """List the structures of the open result, findings first, and keep the selected one."""
        document = self.session.document
        combo_box = self.label_combo_box
        if document is None and combo_box.count():
            return
        kinds = document.label_volume.encoding.kinds if document else ()
        with QSignalBlocker(combo_box):
            _set_combo_box_items(combo_box, {ANY_LESION_LABEL: "Any lesion"})
            for kind in sorted(kinds, key=lambda kind: not kind.is_finding):
                for structure in kind.structures:
                    icon = create_color_icon(structure.color)
                    combo_box.addItem(icon, structure.title, structure.name)
            combo_box.setCurrentIndex(max(combo_box.findData(self.session.brush.label), 0))
        self._update_brush()

    def _show_brush_layer(self) -> None:
        """Fill a partition such as the lobes while it is edited. Otherwise it is only outlined."""
        kind, _ = self.session.brush.target
        self.session.update_display(overlay_name=kind.name if kind.is_partition else MASKS_OVERLAY)

    def _update_brush(self) -> None:
        brush = self.session.brush
        has_hu_range = self.hu_range_checkbox.isChecked()
        low_hu, high_hu = (hu_input.value() for hu_input in self.hu_range_inputs)
        brush.label = self.label_combo_box.currentData()
        brush.radius_mm = self.radius_input.value()
        brush.is_3d = self.brush_3d_checkbox.isChecked()
        brush.range_hu = (low_hu, high_hu) if has_hu_range else None
        for hu_input in self.hu_range_inputs:
            hu_input.setEnabled(has_hu_range)
        self.session.update_display()


def _list_tool_names(*, is_editing_tool: bool) -> list[str]:
    return [name for name, tool in MOUSE_TOOLS.items() if tool.is_editing_tool == is_editing_tool]


def _set_combo_box_items(combo_box: QComboBox, title_by_name: Mapping[str, str]) -> None:
    combo_box.clear()
    for name, title in title_by_name.items():
        combo_box.addItem(title, name)
