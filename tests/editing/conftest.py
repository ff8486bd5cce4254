"""Fixtures for the editor's tests."""

import pytest
from editing_helpers import make_label_volume


@pytest.fixture
def label_volume(phantom):
    """The phantom's true masks."""
    return make_label_volume(phantom)
