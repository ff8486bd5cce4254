"""Writing of `agreement.json` and `agreement.html`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pneumetry.reporting.figures import (
    add_figure_legend,
    create_figure_with_axes,
    render_svg,
    to_svg_data_url,
    use_figure_style,
)
from pneumetry.reporting.html import render_html_page
from pneumetry.storage.atomic import write_atomically
from pneumetry.storage.readings import RATING_LABELS
from pneumetry.storage.studies import read_study_cases, refresh_stale_case_table
from pneumetry.study.agreement.inter_reader import (
    InterReaderAgreement,
    compute_inter_reader_agreement,
)
from pneumetry.study.agreement.reader_model import (
    NUMERIC_ANSWER_GETTERS,
    BlandAltmanStatistics,
    PairedMeasurement,
    ReaderModelAgreement,
    compute_reader_model_agreement,
    extract_paired_measurements,
    find_agreement_outliers,
)
from pneumetry.study.agreement.reading_pairs import load_reading_pairs
from pneumetry.study.case_checks import StudyNote
from pneumetry.study.study import group_by_normalized_name

AGREEMENT_FORMAT_VERSION = 1
AGREEMENT_PAGE_NAME = "agreement.html"
ALL_READINGS_LABEL = "All readings"
_AXIS_UNITS = {"percent": "%", "lobar_score": "score"}
#: This many of the largest differences are listed even if none is an outlier, as in a small study.
_MIN_LISTED_DIFFERENCE_COUNT = 5
#: The axes of the scatter plot extend to at least this value.
_MIN_AXIS_LIMIT = 5
_MARKER_STYLE: dict[str, Any] = {"s": 16, "alpha": 0.8}


@dataclass(frozen=True)
class AgreementReport:
    """What the command prints."""

    #: The label and the agreement of all readings together, and then of each reader.
    columns: list[tuple[str, ReaderModelAgreement]]
    notes: list[StudyNote]


@dataclass(frozen=True)
class _NumericSection:
    """The figures and the notable readings of one numeric question."""

    scatter_plot_url: str
    bland_altman_plot_url: str
    outliers: list[PairedMeasurement]
    #: The outliers, followed by the other largest differences.
    listed_measurements: list[PairedMeasurement]


def write_agreement_report(
    study_directory: Path, readings_path: Path | None = None
) -> AgreementReport:
    """Compare the readings with the model and with each other, and write the page and the JSON.

    The readings come from the table at `readings_path`, or else from the viewer.
    """
    refresh_stale_case_table(study_directory)
    pairs, notes = load_reading_pairs(read_study_cases(study_directory), readings_path)
    pairs_by_reader = group_by_normalized_name(pairs, lambda pair: pair.reading.reader)
    overall = compute_reader_model_agreement(pairs)
    agreement_by_reader = {
        reader: compute_reader_model_agreement(pairs_by_reader[reader])
        for reader in sorted(pairs_by_reader)
    }
    inter_reader_agreements = compute_inter_reader_agreement(pairs)
    sections = {
        question: _build_numeric_section(question, measurements, getattr(overall, question))
        for question in NUMERIC_ANSWER_GETTERS
        if (measurements := extract_paired_measurements(pairs, question))
    }
    columns = [(ALL_READINGS_LABEL, overall), *agreement_by_reader.items()]
    page_html = render_html_page(
        AGREEMENT_PAGE_NAME,
        overall=overall,
        # With one reader, the column of all readings would repeat theirs.
        columns=columns if len(agreement_by_reader) > 1 else columns[1:],
        model_record=pairs[0].model_record,
        numeric_sections=sections,
        inter_reader_agreements=inter_reader_agreements,
        rating_labels=RATING_LABELS,
        notes=notes,
    )
    document = _serialize_agreement(
        overall, agreement_by_reader, inter_reader_agreements, sections, notes
    )
    text_by_filename = {
        AGREEMENT_PAGE_NAME: page_html,
        "agreement.json": json.dumps(document, indent=1, allow_nan=False) + "\n",
    }
    for filename, text in text_by_filename.items():
        with write_atomically(study_directory / filename) as temporary_path:
            temporary_path.write_text(text, "utf-8")
    return AgreementReport(columns, notes)


def _serialize_agreement(
    overall: ReaderModelAgreement,
    agreement_by_reader: dict[str, ReaderModelAgreement],
    inter_reader_agreements: list[InterReaderAgreement],
    sections: dict[str, _NumericSection],
    notes: list[StudyNote],
) -> dict[str, Any]:
    reader_count = len(agreement_by_reader)
    between_readers = None
    for agreement in inter_reader_agreements:
        if len(agreement.readers) == reader_count:
            between_readers = {
                **(agreement.percent or {}),
                **asdict(agreement),
                "readers": reader_count,
            }
    case_ids_by_code = {note.code: sorted(note.names) for note in notes}
    return {
        "format_version": AGREEMENT_FORMAT_VERSION,
        **asdict(overall),
        "readers": {reader: asdict(agreement) for reader, agreement in agreement_by_reader.items()},
        "between_readers": between_readers,
        "reader_pairs": [
            asdict(agreement)
            for agreement in inter_reader_agreements
            if len(agreement.readers) == 2
        ],
        "outliers": {
            question: [_serialize_outlier(outlier) for outlier in section.outliers]
            for question, section in sections.items()
        },
        **{code: case_ids_by_code.get(code, []) for code in ("failed", "excluded", "partial")},
    }


def _serialize_outlier(outlier: PairedMeasurement) -> dict[str, Any]:
    return {key: value for key, value in vars(outlier).items() if key != "patient"}


def _build_numeric_section(
    question: str, measurements: list[PairedMeasurement], statistics: BlandAltmanStatistics
) -> _NumericSection:
    outliers = find_agreement_outliers(measurements, statistics)
    largest_first = sorted(measurements, key=lambda point: -abs(point.difference))
    listed = list(dict.fromkeys(outliers + largest_first[:_MIN_LISTED_DIFFERENCE_COUNT]))
    points_by_reader = group_by_normalized_name(measurements, lambda point: point.reader)
    values_by_reader = {
        reader: np.array([(point.model, point.reading) for point in points]).T
        for reader, points in sorted(points_by_reader.items())
    }
    unit = _AXIS_UNITS[question]
    with use_figure_style():
        scatter_svg = _draw_scatter_plot(values_by_reader, unit)
        bland_altman_svg = _draw_bland_altman_plot(values_by_reader, statistics, unit)
    return _NumericSection(
        to_svg_data_url(scatter_svg), to_svg_data_url(bland_altman_svg), outliers, listed
    )


def _draw_scatter_plot(values_by_reader: dict[str, np.ndarray], unit: str) -> bytes:
    """Return an SVG of the model's values, which are row 0 of each array, against the reader's."""
    figure, axes = create_figure_with_axes()
    handles = {
        reader: axes.scatter(reader_values, model_values, **_MARKER_STYLE)
        for reader, (model_values, reader_values) in values_by_reader.items()
    }
    axes.axline((0, 0), slope=1, color="0.7", linewidth=0.6)
    max_value = max(_MIN_AXIS_LIMIT, *(values.max() for values in values_by_reader.values()))
    limits = (-0.03 * max_value, 1.05 * max_value)
    axes.set(xlabel=f"Reader ({unit})", ylabel=f"Model ({unit})", xlim=limits, ylim=limits)
    return render_svg(add_figure_legend(figure, handles))


def _draw_bland_altman_plot(
    values_by_reader: dict[str, np.ndarray], statistics: BlandAltmanStatistics, unit: str
) -> bytes:
    figure, axes = create_figure_with_axes()
    handles = {}
    for reader, (model_values, reader_values) in values_by_reader.items():
        means = (model_values + reader_values) / 2
        handles[reader] = axes.scatter(means, model_values - reader_values, **_MARKER_STYLE)
    axes.axhline(statistics.bias, color="0.3", linewidth=0.8)
    for limit in (statistics.lower_limit, statistics.upper_limit):
        if limit is not None:
            axes.axhline(limit, color="0.3", linewidth=0.8, linestyle="--")
    axes.set(xlabel=f"Mean of model and reader ({unit})", ylabel="Model minus reader (points)")
    return render_svg(add_figure_legend(figure, handles))
