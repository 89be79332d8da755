"""The subproblem's solver, checked against the KKT conditions with an explicit matrix."""

import numpy as np
import pytest

import lbfgs_jax as lj
from lbfgs_jax.backend import host
from lbfgs_jax.core.hessian.secant_pair import SecantPair
from lbfgs_jax.core.sqp.kkt_system import CompactKKTSystem, DenseKKTSystem
from lbfgs_jax.core.sqp.linearization import Linearization
from lbfgs_jax.core.sqp.quadratic_program import QuadraticProgram, solve_quadratic_program
from tests.helpers import compute_bfgs_inverse

SYSTEMS = {
    "dense": (lj.BFGS(self_scaling=False, hess_inv0=np.eye(1)), DenseKKTSystem),
    "compact": (lj.LBFGS(5, scaling="none"), CompactKKTSystem),
}


def build_approximation(method, rng, n):
    """Return the approximation after four pairs, its state, and H by the textbook formula."""
    initial = {} if isinstance(method, lj.LBFGS) else {"hess_inv0": np.eye(n)}
    hessian = method.build_hessian(n, np.dtype(float), **initial)
    state, root, pairs = hessian.init_state((np.ones(n),)), rng.normal(size=(n, n)), []
    for s in rng.normal(size=(4, n)):
        y = root @ root.T @ s + s / 10
        pairs.append((s, y))
        state = hessian.update(state, SecantPair((s,), (y,), s @ y, s @ y, (y,), np.True_))
    return hessian, state, compute_bfgs_inverse(np.eye(n), pairs)


@pytest.mark.parametrize("elasticity", [0.0, 0.5])
@pytest.mark.parametrize("has_bounds", [False, True])
@pytest.mark.parametrize("name", SYSTEMS)
def test_solution_satisfies_kkt_conditions(name, has_bounds, elasticity):
    method, system_type = SYSTEMS[name]
    for seed in range(25):
        rng = np.random.default_rng(seed)
        n, k = rng.integers(2, 12), rng.integers(1, 30)
        jacobian, point, linear_term = (
            rng.normal(size=(k, n)),
            rng.normal(size=n),
            9 * rng.normal(size=n),
        )
        jacobian[-1] = jacobian[0]
        matrix = np.r_[jacobian, np.eye(n)[: n * has_bounds]]
        widths = rng.exponential(size=(2, len(matrix))) * (rng.random((2, len(matrix))) < 0.8)
        lower, upper = matrix @ point - widths[0], matrix @ point + widths[1]
        split = lambda rows, k=k: (rows[:k], rows[k:])[: 1 + has_bounds]
        with host.use_numpy():
            hessian, state, inverse = build_approximation(method, rng, n)
            constraints = Linearization(np.zeros(k), (jacobian,))
            system = system_type(hessian, state, constraints, has_bounds, np.full(k, elasticity))
            zeros = split(np.zeros(len(matrix)))
            program = QuadraticProgram(system, split(lower), split(upper), zeros)
            (step,), multipliers = solve_quadratic_program(program, (linear_term,), zeros)
        multipliers = np.concatenate(multipliers)
        values = matrix @ step + elasticity * multipliers * (np.arange(len(matrix)) < k)
        np.testing.assert_allclose(
            step, inverse @ (matrix.T @ multipliers - linear_term), atol=1e-7
        )
        assert np.all((values > lower - 1e-9) & (values < upper + 1e-9)), seed
        np.testing.assert_allclose(values[multipliers > 0], lower[multipliers > 0], atol=1e-9)
        np.testing.assert_allclose(values[multipliers < 0], upper[multipliers < 0], atol=1e-9)
