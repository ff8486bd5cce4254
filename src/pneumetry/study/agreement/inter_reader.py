"""Agreement between the readers."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import TypeVar

import numpy as np

from pneumetry.stats.agreement_coefficients import (
    compute_cohen_kappa,
    compute_fleiss_kappa,
    compute_icc,
)
from pneumetry.storage.readings import ReaderAssessment
from pneumetry.study.agreement.reader_model import (
    EXTENT_SCALE,
    GradingScale,
    build_confusion_matrices,
    encode_answers_one_hot,
    select_severity_scale,
)
from pneumetry.study.agreement.reading_pairs import ReadingPair

T = TypeVar("T")
#: A coefficient and its interval, with the numbers of `cases` and `readers` that it is based on.
CoefficientValues = dict[str, float | None]


@dataclass(frozen=True)
class InterReaderAgreement:
    """The agreement of a set of readers.

    Each coefficient is based on the cases that were answered by every reader who answered that
    question at all. It is `None` if there is no such case.
    """

    readers: list[str]
    #: ICC(2,1).
    percent: CoefficientValues | None
    lobar_score: CoefficientValues | None
    #: Cohen's kappa for two readers, and Fleiss's for more.
    extent: CoefficientValues | None
    severity: CoefficientValues | None


def compute_inter_reader_agreement(pairs: list[ReadingPair]) -> list[InterReaderAgreement]:
    """Return the agreement of all readers and, if there are more than two, of each two of them.

    A set of readers that has no case in common is omitted.
    """
    readers = sorted({pair.reading.reader for pair in pairs})
    reader_sets = [readers]
    if len(readers) > 2:
        reader_sets += map(list, combinations(readers, 2))
    agreements = (_compare_readers(reader_set, pairs) for reader_set in reader_sets)
    return [
        agreement
        for agreement in agreements
        if agreement.percent or agreement.lobar_score or agreement.severity
    ]


def _compare_readers(readers: list[str], all_pairs: list[ReadingPair]) -> InterReaderAgreement:
    pairs = [pair for pair in all_pairs if pair.reading.reader in readers]
    return InterReaderAgreement(
        readers=readers,
        percent=_compare_numbers(pairs, lambda reading: reading.percent),
        lobar_score=_compare_numbers(pairs, lambda reading: reading.lobar_score),
        extent=_compare_grades(pairs, EXTENT_SCALE),
        severity=_compare_grades(pairs, select_severity_scale(pairs)),
    )


def _compare_numbers(
    pairs: list[ReadingPair], get_answer: Callable[[ReaderAssessment], float | None]
) -> CoefficientValues | None:
    answers, _ = _build_answer_matrix(pairs, get_answer)
    if not answers:
        return None
    icc = compute_icc(np.array(answers, float))
    return {"cases": len(answers), "readers": len(answers[0]), **icc.to_prefixed_dict("icc")}


def _compare_grades(pairs: list[ReadingPair], scale: GradingScale) -> CoefficientValues | None:
    answers, patient_keys = _build_answer_matrix(pairs, scale.get_reader_grade)
    if not answers:
        return None
    votes = np.array([encode_answers_one_hot(row, scale.labels) for row in answers])
    case_count, reader_count, _ = votes.shape
    if reader_count > 2:
        kappa = compute_fleiss_kappa(votes.sum(axis=1), patient_keys)
    else:
        confusion_matrices = build_confusion_matrices(votes[:, 0], votes[:, 1])
        kappa = compute_cohen_kappa(confusion_matrices, patient_keys)
    return {"cases": case_count, "readers": reader_count, **kappa.to_prefixed_dict("kappa")}


def _build_answer_matrix(
    pairs: list[ReadingPair], get_answer: Callable[[ReaderAssessment], T | None]
) -> tuple[list[list[T]], list[str]]:
    """Return the answers, with a row a case and a column a reader, and the patient of each row.

    Readers without any answer are omitted, and then cases that lack an answer. At least two
    readers must remain.
    """
    answers_by_case: dict[tuple[str, str], dict[str, T]] = defaultdict(dict)
    for pair in pairs:
        if (answer := get_answer(pair.reading)) is not None:
            answers_by_case[pair.case.id, pair.patient_key][pair.reading.reader] = answer
    readers = sorted({reader for answers in answers_by_case.values() for reader in answers})
    rows = []
    patient_keys = []
    for (_, patient_key), answers in answers_by_case.items():
        if len(answers) == len(readers) > 1:
            rows.append([answers[reader] for reader in readers])
            patient_keys.append(patient_key)
    return rows, patient_keys
