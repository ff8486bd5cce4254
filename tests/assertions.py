"""Assertions that tests of every package share."""

from contextlib import contextmanager

import pytest

from pneumetry import InputError


@contextmanager
def assert_input_error(expected_code):
    """Assert that the `with` block raises an `InputError` whose `code` is `expected_code`."""
    with pytest.raises(InputError) as raised:
        yield raised
    assert raised.value.code == expected_code, str(raised.value)
