"""The error bounds that docs/numeric-contract.md states."""

import pytest

from tests.support.function_errors import FUNCTIONS, largest_error


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_within_five_units_in_the_last_place(name):
    error, argument = largest_error(name, step=2039)
    assert error <= 5, f"{name}({argument!r})"
