"""Agreement between a set of readings and the model.

The field names of the dataclasses are the keys of `agreement.json`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pneumetry.measure.severity import (
    EXTENT_GRADES,
    SEVERITY_PATTERNS,
    Severity,
    compute_extent_grade,
)
from pneumetry.stats.agreement_coefficients import (
    AgreementCoefficient,
    compute_cohen_kappa,
    compute_icc,
)
from pneumetry.stats.bootstrap import summarize_with_bootstrap
from pneumetry.stats.inference import NUMERIC_TOLERANCE
from pneumetry.storage.readings import RATING_LABELS, READING_SEVERITIES, ReaderAssessment
from pneumetry.study.agreement.reading_pairs import ReadingPair

_MIN_ACCEPTABLE_RATING = 3
#: Bland and Altman's 95% limits of agreement are this many standard deviations from the bias.
_LIMITS_OF_AGREEMENT_SD = 1.96


@dataclass(frozen=True)
class GradingScale:
    """Ordered classes, and how a reading and a result map to them. `None` is no answer."""

    labels: tuple[str, ...]
    get_reader_grade: Callable[[ReaderAssessment], str | None]
    get_model_grade: Callable[[Severity], str | None]


def _get_reader_extent(reading: ReaderAssessment) -> str | None:
    return None if reading.percent is None else EXTENT_GRADES[compute_extent_grade(reading.percent)]


def _get_reader_severity(reading: ReaderAssessment) -> str | None:
    # In format 1, a reader who saw no lesion had to answer 0% and mild.
    return "none" if reading.severity and reading.percent == 0 else reading.severity


def _get_model_severity(severity: Severity) -> str | None:
    return severity.pattern and READING_SEVERITIES[SEVERITY_PATTERNS.index(severity.pattern)]


def _get_model_binary_severity(severity: Severity) -> str | None:
    grade = _get_model_severity(severity)
    return "mild" if grade == "none" else grade


EXTENT_SCALE = GradingScale(EXTENT_GRADES, _get_reader_extent, lambda severity: severity.extent)
_SEVERITY_SCALE = GradingScale(READING_SEVERITIES, _get_reader_severity, _get_model_severity)
_BINARY_SEVERITY_SCALE = GradingScale(
    ("mild", "severe"), lambda reading: reading.severity, _get_model_binary_severity
)


def select_severity_scale(pairs: list[ReadingPair]) -> GradingScale:
    """Return a scale with the class "none" if any reader answered it, or was offered it.

    A reading that has a `seed` comes from a viewer that offers it.
    """
    has_none_class = any(
        pair.reading.severity == "none" or pair.reading.seed is not None for pair in pairs
    )
    return _SEVERITY_SCALE if has_none_class else _BINARY_SEVERITY_SCALE


#: For each numeric question, a function that returns the model's value and the reader's.
NUMERIC_ANSWER_GETTERS: dict[str, Callable[[ReadingPair], tuple[float | None, float | None]]] = {
    "percent": lambda pair: (
        pair.model_record.measurements.both.lesion_percent,
        pair.reading.percent,
    ),
    "lobar_score": lambda pair: (pair.model_record.severity.lobar_score, pair.reading.lobar_score),
}


@dataclass(frozen=True)
class BlandAltmanStatistics:
    """Bland-Altman analysis of the model's value minus the reader's, and their correlation."""

    n: int
    bias: float
    #: From a bootstrap over patients.
    bias_ci_low: float | None
    bias_ci_high: float | None
    sd: float | None
    lower_limit: float | None
    upper_limit: float | None
    mean_absolute_difference: float
    pearson: float | None
    spearman: float | None
    icc: float | None
    #: `None` if any case has several readings, which are not independent.
    icc_ci_low: float | None
    icc_ci_high: float | None


@dataclass(frozen=True)
class CategoricalAgreement:
    """Agreement on one `GradingScale`."""

    n: int
    labels: list[str]
    #: The readers' grades are the rows, and the model's are the columns.
    confusion: list[list[int]]
    accuracy: float
    kappa: float | None
    kappa_ci_low: float | None
    kappa_ci_high: float | None
    linear_kappa: float | None
    linear_kappa_ci_low: float | None
    linear_kappa_ci_high: float | None


@dataclass(frozen=True)
class RatingStatistics:
    """The distribution of the readers' ratings of the overlay."""

    n: int
    counts: dict[int, int]
    mean: float
    acceptable_percent: float


@dataclass(frozen=True)
class ReaderModelAgreement:
    """The statistics of each question, or `None` where no reading answers it."""

    cases: int
    percent: BlandAltmanStatistics | None
    lobar_score: BlandAltmanStatistics | None
    extent: CategoricalAgreement | None
    severity: CategoricalAgreement | None
    rating: RatingStatistics | None
    slice_rating: RatingStatistics | None


@dataclass(frozen=True)
class PairedMeasurement:
    """The model's value and one reader's, for one case."""

    id: str
    patient: str
    reader: str
    model: float
    reading: float

    @property
    def difference(self) -> float:
        """The model's value minus the reader's."""
        return self.model - self.reading


def compute_reader_model_agreement(pairs: list[ReadingPair]) -> ReaderModelAgreement:
    """Return the agreement of all readings in `pairs`, pooled, with the model."""
    readings = [pair.reading for pair in pairs]
    scan_ratings = [reading.rating for reading in readings if reading.rating]
    slice_ratings = [rating for reading in readings for rating in reading.slice_ratings.values()]
    return ReaderModelAgreement(
        cases=len({pair.case.id for pair in pairs}),
        percent=_compute_bland_altman(extract_paired_measurements(pairs, "percent")),
        lobar_score=_compute_bland_altman(extract_paired_measurements(pairs, "lobar_score")),
        extent=_compute_categorical_agreement(pairs, EXTENT_SCALE),
        severity=_compute_categorical_agreement(pairs, select_severity_scale(pairs)),
        rating=_summarize_ratings(scan_ratings),
        slice_rating=_summarize_ratings(slice_ratings),
    )


def extract_paired_measurements(pairs: list[ReadingPair], question: str) -> list[PairedMeasurement]:
    """Return the values of `question`, a key of `NUMERIC_ANSWER_GETTERS`, where both have one."""
    measurements = []
    for pair in pairs:
        model_value, reader_value = NUMERIC_ANSWER_GETTERS[question](pair)
        if model_value is not None and reader_value is not None:
            measurements.append(
                PairedMeasurement(
                    pair.case.id, pair.patient_key, pair.reading.reader, model_value, reader_value
                )
            )
    return measurements


def find_agreement_outliers(
    measurements: list[PairedMeasurement], statistics: BlandAltmanStatistics
) -> list[PairedMeasurement]:
    """Return the measurements outside the limits of agreement, the farthest first."""
    if statistics.upper_limit is None:
        return []

    def compute_deviation(measurement: PairedMeasurement) -> float:
        return abs(measurement.difference - statistics.bias)

    max_deviation = statistics.upper_limit - statistics.bias + NUMERIC_TOLERANCE
    outliers = [point for point in measurements if compute_deviation(point) > max_deviation]
    return sorted(outliers, key=compute_deviation, reverse=True)


def _compute_bland_altman(measurements: list[PairedMeasurement]) -> BlandAltmanStatistics | None:
    from scipy import stats

    if not measurements:
        return None
    values = np.array([(point.model, point.reading) for point in measurements], float)
    model_values, reader_values = values.T
    differences = model_values - reader_values
    bias = summarize_with_bootstrap(differences.tolist(), [point.patient for point in measurements])
    sd = float(np.std(differences, ddof=1)) if len(measurements) > 1 else None
    pearson = spearman = None
    if np.ptp(model_values) and np.ptp(reader_values):
        pearson = float(stats.pearsonr(model_values, reader_values).statistic)
        spearman = float(stats.spearmanr(model_values, reader_values).statistic)
    icc = compute_icc(values)
    if len({point.id for point in measurements}) < len(measurements):
        icc = AgreementCoefficient(icc.value)
    return BlandAltmanStatistics(
        n=len(measurements),
        bias=bias.mean,
        bias_ci_low=bias.ci_low,
        bias_ci_high=bias.ci_high,
        sd=sd,
        lower_limit=None if sd is None else bias.mean - _LIMITS_OF_AGREEMENT_SD * sd,
        upper_limit=None if sd is None else bias.mean + _LIMITS_OF_AGREEMENT_SD * sd,
        mean_absolute_difference=float(np.abs(differences).mean()),
        pearson=pearson,
        spearman=spearman,
        **icc.to_prefixed_dict("icc"),
    )


def encode_answers_one_hot(answers: Sequence[str | None], labels: Sequence[str]) -> np.ndarray:
    """Return a row for each answer, with 1 in the column of its label and 0 elsewhere."""
    return np.array([[answer == label for label in labels] for answer in answers], int)


def build_confusion_matrices(row_votes: np.ndarray, column_votes: np.ndarray) -> np.ndarray:
    """Return a confusion matrix for each case, from the one-hot answers of two raters."""
    return row_votes[:, :, None] * column_votes[:, None, :]


def _compute_categorical_agreement(
    pairs: list[ReadingPair], scale: GradingScale
) -> CategoricalAgreement | None:
    reader_grades = []
    model_grades = []
    patient_keys = []
    for pair in pairs:
        reader_grade = scale.get_reader_grade(pair.reading)
        model_grade = scale.get_model_grade(pair.model_record.severity)  # None for a partial scan.
        if reader_grade and model_grade:
            reader_grades.append(reader_grade)
            model_grades.append(model_grade)
            patient_keys.append(pair.patient_key)
    if not patient_keys:
        return None
    matrices = build_confusion_matrices(
        encode_answers_one_hot(reader_grades, scale.labels),
        encode_answers_one_hot(model_grades, scale.labels),
    )
    confusion = matrices.sum(axis=0)
    kappa = compute_cohen_kappa(matrices, patient_keys)
    linear_kappa = compute_cohen_kappa(matrices, patient_keys, use_linear_weights=True)
    return CategoricalAgreement(
        len(matrices),
        list(scale.labels),
        confusion.tolist(),
        float(confusion.trace() / len(matrices)),
        **kappa.to_prefixed_dict("kappa"),
        **linear_kappa.to_prefixed_dict("linear_kappa"),
    )


def _summarize_ratings(ratings: list[int]) -> RatingStatistics | None:
    if not ratings:
        return None
    acceptable_count = sum(rating >= _MIN_ACCEPTABLE_RATING for rating in ratings)
    return RatingStatistics(
        n=len(ratings),
        counts={rating: ratings.count(rating) for rating in RATING_LABELS},
        mean=float(np.mean(ratings)),
        acceptable_percent=100 * acceptable_count / len(ratings),
    )
