"""The entry point of the `pneumetry` command, and the list of its subcommands."""

import io
import os
import sys
from typing import Annotated

import typer

from pneumetry.cli import pacs_commands, scan_commands, study_commands, train_commands
from pneumetry.cli.framework import VerboseOption, create_command_group
from pneumetry.errors import InputError, format_error_message, replace_keywords_with_flags
from pneumetry.process import configure_interpreter
from pneumetry.version import __version__

_EXIT_FAILURE = 1
_EXIT_REFUSED = 2

app = create_command_group(
    "Measure pneumonia on chest CT. Research software, not a medical device.",
    {
        "analyze": scan_commands.run_analyze,
        "demo": scan_commands.run_demo,
        "compare": scan_commands.run_compare,
        "view": scan_commands.run_view,
        "batch": study_commands.run_batch,
        "cohort": study_commands.run_cohort,
        "evaluate": study_commands.run_evaluate,
        "agreement": study_commands.run_agreement,
        "synthesize": train_commands.run_synthesize,
        "receive": pacs_commands.run_receive,
        "send": pacs_commands.run_send,
        "pull": pacs_commands.run_pull,
    },
)
app.add_typer(
    create_command_group(
        "Train a model on your own cases. Repeat a command to resume it.",
        {
            "unet": train_commands.run_train_unet,
            "ensemble": train_commands.run_train_ensemble,
            "lobes": train_commands.run_train_lobes,
            "twin": train_commands.run_train_twin,
        },
    ),
    name="train",
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"pneumetry {__version__}")
        raise typer.Exit


@app.callback()
def _accept_global_options(
    verbose: VerboseOption = False,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Declare the options that precede a subcommand. Their callbacks do the work."""


def main() -> None:
    """Run the command in `sys.argv`. Exit with 2 for refused input, and 1 for any other error."""
    # The work is already threaded by slice, so the libraries' thread pools would only compete.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    configure_interpreter()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="pneumetry")
    except Exception as error:
        print(f"Error: {replace_keywords_with_flags(format_error_message(error))}", file=sys.stderr)
        sys.exit(_EXIT_REFUSED if isinstance(error, InputError) else _EXIT_FAILURE)
