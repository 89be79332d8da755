"""A final correction of a dense inverse Hessian, from the evaluations nearest to the solution.

A BFGS matrix satisfies only its latest secant equation, and self-scaling or a late restart can
leave it far from the true inverse Hessian. SciPy's users read `hess_inv` as that inverse.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# A pair is used if its error is estimated to be below this fraction of it.
_MAX_RELATIVE_ERROR = 0.03
_ROUNDING_ERROR = 8 * float(np.finfo(np.float64).eps)


class GradientSample(NamedTuple):
    """One evaluation of the gradient.

    Attributes:
        x: The point.
        gradient: The gradient there.
        error: A bound on the error of each component, beyond rounding.
    """

    x: np.ndarray
    gradient: np.ndarray
    error: np.ndarray | float = 0


def correct_inverse_hessian(
    matrix: np.ndarray, solution: GradientSample, samples: Iterable[GradientSample], noise: float
) -> np.ndarray:
    """Return the block BFGS update of `matrix` with the pairs from `solution` to `samples`.

        H₊ = (I − SYᵀ)·H·(I − YSᵀ) + SSᵀ

    The pairs (s, y) are made biorthonormal, SᵀY = I, in order of increasing sᵀy. H₊ is positive
    definite, and exact for a quadratic once the steps span the space.

    Args:
        matrix: H.
        solution: The final point of the solve.
        samples: Other evaluations.
        noise: The smallest change in value that is resolved. A smaller sᵀy is not trusted.
    """
    size = len(matrix)
    with np.errstate(all="ignore"):
        pairs = [
            (x - solution.x, gradient - solution.gradient, error + solution.error)
            for x, gradient, error in samples
        ]
        pairs = [pair for pair in pairs if noise < pair[0] @ pair[1] < np.inf]
        steps, gradient_changes, count = np.zeros((size, size)), np.zeros((size, size)), 0
        for s, y, error in sorted(pairs, key=lambda pair: pair[0] @ pair[1]):
            # The coefficients are equal if one symmetric matrix explains all pairs.
            s_coefficients, y_coefficients = gradient_changes[:count] @ s, steps[:count] @ y
            rounding_error = _ROUNDING_ERROR * np.abs(y) @ (np.abs(solution.x) + np.abs(s))
            s, y = s - s_coefficients @ steps[:count], y - y_coefficients @ gradient_changes[:count]
            curvature, asymmetry = s @ y, np.linalg.norm(s_coefficients - y_coefficients)
            curvature_error = asymmetry * np.sqrt(curvature) + np.linalg.norm(s * error)
            if (
                curvature > noise
                and curvature_error + rounding_error < _MAX_RELATIVE_ERROR * curvature
            ):
                steps[count], gradient_changes[count] = (v / np.sqrt(curvature) for v in (s, y))
                count += 1
            if count == size:
                break
    steps, gradient_changes = steps[:count], gradient_changes[:count]
    matrix = matrix - steps.T @ (gradient_changes @ matrix)
    matrix = matrix - (matrix @ gradient_changes.T) @ steps + steps.T @ steps
    return (matrix + matrix.T) / 2
