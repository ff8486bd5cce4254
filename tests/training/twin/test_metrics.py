import pytest

from pneumetry.training.twin.metrics import detect_training_failure


def build_history(*healing_values):
    return [{"healing": healing} for healing in healing_values]


def test_detect_training_failure_accepts_improving_run():
    assert detect_training_failure(build_history(0.2, 0.7, 0.8), fraction_spent=0.9) is None


@pytest.mark.parametrize(
    ("healing_values", "expected_word"),
    [((0.02, 0.03, 0.02), "collapsed"), ((0.5, 0.8, 0.4), "cheating")],
)
def test_detect_training_failure_reports_collapse_and_cheating(healing_values, expected_word):
    warning = detect_training_failure(build_history(*healing_values), fraction_spent=0.9)
    assert expected_word in warning
