"""Adapting Typer: option groups, `--verbose`, unchecked paths and progress messages."""

import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Annotated, Any

import typer

from pneumetry.errors import replace_keywords_with_flags

Command = Callable[..., None]


def _enable_debug_logging(is_requested: bool) -> None:
    if is_requested:
        logging.basicConfig(format="%(relativeCreated)6d ms %(name)s: %(message)s")
        logging.getLogger("pneumetry").setLevel(logging.DEBUG)


VerboseOption = Annotated[
    bool,
    typer.Option(
        "--verbose",
        callback=_enable_debug_logging,
        help="Log each step, and where an error arose. The log may hold paths.",
    ),
]


def create_command_group(help_text: str, commands: Mapping[str, Command]) -> typer.Typer:
    """Return a Typer application with a subcommand for each entry of `commands`."""
    app = typer.Typer(
        help=help_text,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, command in commands.items():
        app.command(name)(_expand_option_groups(command))
    return app


def _expand_option_groups(command: Command) -> Command:
    """Return `command` with each dataclass parameter replaced by its fields, and with `--verbose`.

    The command receives an instance of the dataclass, so a shared option is declared only once.
    """
    groups: dict[str, type] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[parameter.name] = group
            parameters += inspect.signature(group).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def invoke_command(*, verbose: bool, **arguments: Any) -> None:
        for name, group in groups.items():
            values = {field.name: arguments.pop(field.name) for field in fields(group)}
            arguments[name] = group(**values)
        command(**arguments)

    kind = inspect.Parameter.KEYWORD_ONLY
    parameters.append(inspect.Parameter("verbose", kind, default=False, annotation=VerboseOption))
    signature = inspect.Signature([parameter.replace(kind=kind) for parameter in parameters])
    invoke_command.__signature__ = signature  # type: ignore[attr-defined]
    invoke_command.__annotations__ = {item.name: item.annotation for item in parameters}
    return invoke_command


def create_path_option(metavar: str, help_text: str, *flags: str) -> typer.models.OptionInfo:
    """Return an option that Typer does not check: its error would quote an identifying path."""
    return typer.Option(*flags, metavar=metavar, help=help_text, readable=False)


def create_path_argument(metavar: str, help_text: str) -> typer.models.ArgumentInfo:
    """Return an argument that Typer does not check, as for `create_path_option`."""
    return typer.Argument(metavar=metavar, help=help_text, readable=False, show_default=False)


def print_progress(message: str) -> None:
    """Print one line to standard error, with each Python keyword replaced by its flag."""
    print(replace_keywords_with_flags(message), file=sys.stderr, flush=True)
