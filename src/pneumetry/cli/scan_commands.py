"""The commands for one patient: `analyze`, `demo`, `compare` and `view`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pneumetry.cli.framework import create_path_argument, create_path_option, print_progress
from pneumetry.cli.options import (
    ExportOption,
    IdentifyOption,
    OutputDirectoryOption,
    PipelineArguments,
    ScanArgument,
    SeriesOption,
    WindowOption,
)
from pneumetry.errors import InputError, require_extra

if TYPE_CHECKING:
    from pneumetry.imaging.volumes import Scan
    from pneumetry.pipeline.configuration import Pipeline
    from pneumetry.pipeline.user_masks import UserMaskSources


def run_analyze(
    scan: ScanArgument,
    output_directory: OutputDirectoryOption,
    pipeline_arguments: PipelineArguments,
    series: SeriesOption = None,
    window: WindowOption = None,
    lungs: Annotated[
        Path | None,
        create_path_option(
            "MASK", "Use these lungs: one label, or 1 left and 2 right or the reverse.", "--lungs"
        ),
    ] = None,
    lobes: Annotated[
        Path | None,
        create_path_option(
            "MASK", "Use these lobes: lungmask's codes 1-5, or TotalSegmentator's 10-14.", "--lobes"
        ),
    ] = None,
    lesions: Annotated[
        Path | None,
        create_path_option(
            "MASK", "Measure these lesions: one label, or patterns as 1 and 2.", "--lesions"
        ),
    ] = None,
    pleura: Annotated[
        Path | None,
        create_path_option("MASK", "Use this pleura: 1 effusion, 2 pneumothorax.", "--pleura"),
    ] = None,
    export: ExportOption = "",
    identify: IdentifyOption = False,
) -> None:
    """Measure one scan."""
    from pneumetry.pipeline.user_masks import UserMaskSources

    pipeline = pipeline_arguments.build_pipeline(window)
    masks = UserMaskSources(lungs=lungs, lobes=lobes, lesions=lesions, pleura=pleura)
    _analyze_and_report(
        scan, output_directory, pipeline, masks, series=series, identify=identify, export=export
    )


def run_demo(output_directory: OutputDirectoryOption = Path("pneumetry-demo")) -> None:
    """Measure a generated phantom."""
    from pneumetry.synthesis.phantom import make_phantom

    _analyze_and_report(make_phantom().scan, output_directory, PipelineArguments().build_pipeline())


def _analyze_and_report(
    scan: "Path | Scan",
    output_directory: Path,
    pipeline: "Pipeline",
    masks: "UserMaskSources | None" = None,
    *,
    series: str | None = None,
    identify: bool = False,
    export: str = "",
) -> None:
    from pneumetry.api import analyze_source
    from pneumetry.export.kinds import parse_export_kinds
    from pneumetry.export.result_files import list_writer_modules
    from pneumetry.reporting.sections import build_primary_sections
    from pneumetry.reporting.text import render_text_report
    from pneumetry.storage.results import RESULT_FORMAT

    exports = parse_export_kinds(export)
    RESULT_FORMAT.check_writable(output_directory)
    result = analyze_source(
        pipeline,
        scan,
        series=series,
        masks=masks,
        on_progress=print_progress,
        requires_dicom_export="dicom" in exports,
        preloaded_modules=[*list_writer_modules(exports), "rich.console", "rich.table"],
    )
    print_progress("Writing the result")
    result.save(output_directory, identify=identify, export=exports)
    if result.scan.selection:
        print(result.scan.selection, "Other series:", *result.scan.other_series, sep="\n  ")
    print(render_text_report(build_primary_sections(result)))
    print(f"Report: {output_directory / 'report.html'}")


def run_compare(
    before: Annotated[Path, create_path_argument("BEFORE", "The earlier scan, or its result.")],
    after: Annotated[Path, create_path_argument("AFTER", "The later scan, or its result.")],
    output_directory: OutputDirectoryOption,
    recruitment: Annotated[
        bool, typer.Option("--recruitment", help="BEFORE is the lower pressure, or supine.")
    ] = False,
    same_patient: Annotated[
        bool, typer.Option("--same-patient", help="Compare even if the IDs or anatomy differ.")
    ] = False,
    export: Annotated[str, typer.Option(metavar="pdf", help="Also write a PDF.")] = "",
    identify: IdentifyOption = False,
) -> None:
    """Measure what has changed between two scans of one patient."""
    from pneumetry.followup.change import is_pdf_requested
    from pneumetry.followup.change_saving import CHANGE_FORMAT
    from pneumetry.followup.comparison import compare
    from pneumetry.followup.report import iter_change_summary_sections
    from pneumetry.reporting.text import render_text_report

    is_pdf_requested(export)  # This refuses any other export before the work begins.
    CHANGE_FORMAT.check_writable(output_directory)
    change = compare(
        before, after, recruitment=recruitment, same_patient=same_patient, progress=print_progress
    )
    print_progress("Writing the comparison")
    change.save(output_directory, identify=identify, export=export)
    print(render_text_report(list(iter_change_summary_sections(change))))
    print(f"Report: {output_directory / 'report.html'}")


def run_view(
    path: Annotated[
        Path | None, create_path_argument("[SCAN|RESULT|STUDY|CHANGE]", "What to open.")
    ] = None,
    later_path: Annotated[
        Path | None, create_path_argument("[LATER]", "A later result, to show beside the first.")
    ] = None,
    reader: Annotated[
        str | None, typer.Option(metavar="NAME", help="Begin or resume this reader's reading.")
    ] = None,
    screenshot: Annotated[
        Path | None, create_path_option("FILE.png", "Save an image of the window, and exit.")
    ] = None,
    identify: Annotated[
        bool, typer.Option("--identify", help="Leave name, ID and date in the screenshot.")
    ] = False,
) -> None:
    """Check, correct and rate results in the viewer."""
    require_extra("The viewer", "viewer", "PySide6")
    paths = list(filter(None, (path, later_path)))
    if not all(map(Path.exists, paths)):
        raise InputError(
            "The file or directory to open does not exist. Check its path.", code="path_not_found"
        )
    if reader is not None and len(paths) != 1:
        raise InputError(
            f"--reader requires one study or result directory, but {len(paths)} were given.",
            code="reader_requires_one_path",
        )
    if screenshot and screenshot.suffix.lower() != ".png":
        raise InputError(
            "--screenshot writes a PNG file. Give a name that ends in .png.",
            code="invalid_screenshot_name",
        )
    try:
        from pneumetry.viewer import app
    except ImportError as error:
        raise InputError(
            f"Qt could not be loaded ({error}). Install the system libraries that the manual's "
            "page on the viewer lists.",
            code="qt_unavailable",
        ) from None
    if screenshot:
        app.take_screenshot(paths, reader, screenshot, identify=identify)
    else:
        app.run_viewer(paths, reader)
