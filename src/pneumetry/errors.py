"""The errors and warnings that users see, and the formatting of any exception for them."""

import logging
import re
from dataclasses import dataclass
from importlib.util import find_spec

_logger = logging.getLogger(__name__)
#: The flags that are not simply their Python keyword with hyphens.
_IRREGULAR_FLAGS = {
    "repair_radius_mm": "repair-radius",
    "significant_consolidation_percent": "significant-consolidation",
    "time_limit_s": "time-limit",
    "trim_percent": "trim",
}


@dataclass(frozen=True)
class ResultWarning:
    """A warning that is stored with a result. `code` is stable, and `message` may change."""

    code: str
    message: str


class InputError(ValueError):
    """An input or an option was refused.

    The message names the cause and the remedy. It is safe to share: it holds no name, ID, date,
    UID or path from the scan. It names an option by its Python keyword, such as `window=`, which
    the command line replaces with the flag.

    Attributes:
        code: A stable identifier of the cause, such as "no_lungs". Programs should test this,
            because the wording of a message may change in any release.

    Examples:
        ```python
        try:
            pneumetry.analyze("scan.nii.gz")
        except pneumetry.InputError as error:
            print(error.code, error)
        ```
    """

    code = "invalid_input"

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        if code:
            self.code = code


class NoLungsError(InputError):
    """The scan is readable, but shows no lungs."""

    code = "no_lungs"


class MissingWindowError(InputError):
    """The scan is an 8-bit image, and the HU of its black and white were not given."""

    code = "missing_window"


class NoSegmentsError(InputError):
    """A file of named segments has no segment of the requested layer."""

    code = "no_segments"


class DifferentPatientsError(InputError):
    """Two scans that were to be compared appear to be of different patients."""

    code = "different_patients"

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason} If they are of the same patient, add `same_patient=True`."


class ScanMovedError(InputError):
    """The scan of a stored result is not at its recorded path."""

    code = "scan_moved"


class ResultModifiedError(InputError):
    """Saving would overwrite a change that another program or window made to a stored result."""

    code = "result_modified"

    def __str__(self) -> str:
        return "The stored result has been changed from elsewhere. Open it again."


def format_error_message(error: Exception) -> str:
    """Return a message for any exception that holds no path or header value, and log the rest."""
    _logger.debug("The error arose here:", exc_info=error)
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError):
        return "There is not enough memory. Close other programs, or crop the scan."
    if isinstance(error, OSError) and error.strerror:
        return f"A file could not be read or written: {error.strerror}."
    return (
        f"An internal error ({type(error).__name__}) occurred in pneumetry or in a library that it "
        "uses. Your files are not the cause. Repeat the command with --verbose for the traceback."
    )


def replace_keywords_with_flags(message: str) -> str:
    """Replace each Python keyword in `message`, such as `method='twin'`, with its flag."""

    def format_flag(match: re.Match[str]) -> str:
        keyword, value = match.groups()
        flag = _IRREGULAR_FLAGS.get(keyword, keyword).replace("_", "-")
        value = "" if value == "True" else re.sub(r"[()']|,(?= )", "", value)
        return f"--{flag} {value}".strip()

    return re.sub(r"`([a-z_]+)=([^`]*)`", format_flag, message)


def require_extra(feature: str, extra: str, *module_names: str) -> None:
    """Raise `InputError` unless every module that `feature` needs from `extra` is installed."""
    if not all(map(find_spec, module_names)):
        raise InputError(
            f"{feature} needs the `{extra}` extra. In the source directory, run: "
            f"pip install '.[{extra}]'",
            code="missing_extra",
        )


def check_format_version(version: object, max_version: int, kind: str) -> None:
    """Raise `InputError` unless this release can read `version` of a `kind`, such as "result"."""
    if not isinstance(version, int):
        raise InputError(
            f"This {kind} has no format_version, so pneumetry did not write it.",
            code="missing_format_version",
        )
    if version > max_version:
        raise InputError(
            f"This {kind} has format version {version}, and this release reads up to "
            f"{max_version}. Upgrade pneumetry to open it.",
            code="unsupported_format_version",
        )
