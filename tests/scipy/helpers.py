"""Helpers for the tests of the SciPy adapter."""


def record_calls(fun):
    """Return a wrapper of `fun`, and the list of the points at which it has been called."""
    points = []
    return lambda x: (points.append(x.copy()), fun(x))[1], points
