"""Marks for single cases of a parametrized test."""

import pytest


def slow(*values):
    """A case that only the slow suite runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
