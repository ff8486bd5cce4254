"""The File menu: opening, analyzing, saving and exporting."""

from functools import partial
from pathlib import Path

from PySide6.QtWidgets import QMenu

from pneumetry.viewer.file_controller import REPORT_FILENAME, FileController
from pneumetry.viewer.menus.action_registry import ActionRegistry
from pneumetry.viewer.widgets import dialogs
from pneumetry.viewer.widgets.notifications import open_in_default_application
from pneumetry.viewer.widgets.view_layout import ViewStack


def add_file_menu(
    registry: ActionRegistry, controller: FileController, view_stack: ViewStack
) -> None:
    """Append the File menu to the menu bar."""
    menu = registry.add_menu("&File")
    _add_open_actions(registry, menu, controller)
    menu.addSeparator()
    _add_save_actions(registry, menu, controller)
    _add_sharing_actions(registry, menu, controller, view_stack)
    menu.addSeparator()
    _add_results_directory_actions(registry, menu, controller)
    registry.add_action(menu, "quit", "Quit", registry.window.close, "Ctrl+Q")


def _add_open_actions(registry: ActionRegistry, menu: QMenu, controller: FileController) -> None:
    window = registry.window

    def compare_with_earlier_result() -> None:
        document = registry.session.document
        assert document is not None
        on_select = partial(controller.compare_visits, after_path=document.directory)
        dialogs.choose_directory(window, "Choose the earlier result", on_select)

    open_directory = partial(dialogs.choose_directory, window, "Open", controller.open_path)
    open_file = partial(dialogs.choose_file, window, "Open", controller.open_path)
    registry.add_action(menu, "open_directory", "Open folder…", open_directory, "Ctrl+O")
    registry.add_action(menu, "open_file", "Open file…", open_file, "Ctrl+Shift+O")
    add_action = partial(registry.add_action, menu, is_enabled=registry.can_edit)
    add_action("compare", "Compare with an earlier result…", compare_with_earlier_result)
    add_action("analyze", "Analyze", controller.analyze_current_scan, "Ctrl+R")


def _add_save_actions(registry: ActionRegistry, menu: QMenu, controller: FileController) -> None:
    session = registry.session

    def open_report() -> None:
        assert session.document is not None
        report_path = session.document.directory / REPORT_FILENAME
        controller.run_after_saving(partial(open_in_default_application, report_path))

    save = controller.save_document
    registry.add_action(
        menu,
        "save",
        "Save",
        save,
        "Ctrl+S",
        is_enabled=lambda: session.can_edit and session.has_unsaved_edits,
    )
    add_action = partial(registry.add_action, menu, is_enabled=registry.can_edit)
    add_action("open_report", "Open the report", open_report, toolbar_text="Report")
    add_action("export_pdf", "Export PDF", partial(save, "pdf"), "Ctrl+P", toolbar_text="PDF")
    add_action("export_dicom", "Export DICOM", partial(save, "dicom"))
    add_action("export_slicer", "Export for 3D Slicer", partial(save, "slicer"))


def _add_sharing_actions(
    registry: ActionRegistry, menu: QMenu, controller: FileController, view_stack: ViewStack
) -> None:
    session = registry.session

    def save_snapshot(path: Path) -> None:
        if path.suffix.lower() != ".png":
            path = path.with_name(f"{path.name}.png")
        if session.try_operation(partial(view_stack.save_snapshot, path)):
            controller.output_written.emit("The snapshot is saved.", path)

    def is_identified() -> bool:
        return session.document is not None and session.document.scan_source.identify

    registry.add_action(
        menu,
        "save_snapshot",
        "Save a snapshot…",
        lambda: dialogs.choose_output_file(
            registry.window, "Snapshot", "snapshot.png", "PNG (*.png)", save_snapshot
        ),
        "Ctrl+Shift+S",
        is_enabled=lambda: session.labeled_scan is not None,
    )
    registry.add_action(
        menu,
        "toggle_identify",
        "Name the patient on this result's reports",
        lambda: controller.save_document(identify=not is_identified()),
        is_enabled=registry.can_edit,
        is_checked=is_identified,
    )
    registry.add_action(
        menu,
        "export_corrected_cases",
        "List corrected cases for training…",
        lambda: dialogs.choose_output_file(
            registry.window,
            "Save the list. It holds the scans' paths.",
            "corrected-cases.csv",
            "Case list (*.csv)",
            controller.export_corrected_cases,
        ),
        is_enabled=registry.can_edit,
    )


def _add_results_directory_actions(
    registry: ActionRegistry, menu: QMenu, controller: FileController
) -> None:
    def choose_results_directory() -> None:
        dialogs.choose_directory(
            registry.window,
            "Where to keep results",
            controller.set_results_directory,
            controller.results_directory,
        )
        registry.refresh_actions()

    registry.add_action(menu, "set_results_directory", "Results folder…", choose_results_directory)
    registry.add_action(
        menu,
        "open_results_directory",
        "Open earlier results",
        lambda: controller.open_path(controller.results_directory),
        is_enabled=lambda: controller.results_directory.exists(),
    )
