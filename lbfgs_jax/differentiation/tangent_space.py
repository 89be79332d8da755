"""Reduce a solution with general constraints to an unconstrained one, for its derivatives.

Let r = c − limit for the active constraints, with Jacobian J on the free variables, and let N be a
right inverse of J. The map x(z) = z − N·r(z) moves any z near the solution onto the constraints, to
first order. At the solution the gradient of the Lagrangian L is zero, so

    φ(z) = L(x(z), λ) + ½·‖x(z) − z‖²

has its minimum there. Its Hessian is that of L on the tangent space, and the identity on the range
of N. Implicit differentiation of φ therefore solves the KKT system, by the null-space method.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lbfgs_jax.backend import vector, xp
from lbfgs_jax.backend.pytree import (
    PyTree,
    is_traced,
    pytree_dataclass,
    static_field,
    stop_gradient,
)
from lbfgs_jax.backend.vector import Vector, contract
from lbfgs_jax.core.hessian.history_buffer import HistoryBuffer, compute_gram_matrix
from lbfgs_jax.core.sqp.linearization import Linearization
from lbfgs_jax.differentiation.active_set import ActiveSet
from lbfgs_jax.differentiation.dense_inverse import DenseInverse
from lbfgs_jax.differentiation.inverse_hessian import InverseHessian
from lbfgs_jax.problem.layout import Layout
from lbfgs_jax.problem.objective import Objective, PartitionedTree, pack_gradient, unpack_gradient
from lbfgs_jax.problem.resolved_options import ResolvedOptions
from lbfgs_jax.problem.state import State
from lbfgs_jax.problem.traced_constraints import TracedConstraints


@pytree_dataclass
class TangentSpace:
    """The active constraints in a basis Q = T·J of independent rows. The other rows are zero.

    Attributes:
        transform: T, for which Q·S²·Qᵀ is the identity up to rounding. S is the variables' scale.
        gram_inverse: The inverse of that product.
        basis: Q.
        normals: Nᵀ = `gram_inverse`·Q·S².
        is_independent: The mask of the rows of Q that are not zero.
    """

    transform: Array
    gram_inverse: Array
    basis: Linearization
    normals: Linearization
    is_independent: Array

    @staticmethod
    def from_jacobian(
        constraints: Linearization, is_active: Array, free_scales: Vector
    ) -> TangentSpace:
        """Build the space. `free_scales` is S, with zeros for the variables that are fixed."""
        expand = lambda mask, rows: mask.reshape((-1,) + (1,) * (rows.ndim - 1))
        jacobian = vector.map_blocks(
            lambda rows, s: xp.where(expand(is_active, rows) & (s[None] > 0), rows, 0),
            *(constraints.jacobian, free_scales),
        )
        apply_scales = lambda buffer: vector.map_blocks(
            lambda rows, s: rows * s[None], buffer, free_scales
        )
        # Derivatives do not depend on the basis, and those of repeated eigenvalues do not exist.
        transform, is_independent = _orthonormalize(stop_gradient(apply_scales(jacobian)))

        basis = tuple(contract(transform, rows) for rows in jacobian)
        scaled = apply_scales(basis)
        padding = xp.diag((~is_independent).astype(transform.dtype))
        gram_inverse = xp.inv(compute_gram_matrix(scaled, scaled) + padding)
        normals = tuple(contract(gram_inverse, rows) for rows in apply_scales(scaled))
        values = xp.zeros_like(constraints.values)
        return TangentSpace(
            transform,
            gram_inverse,
            Linearization(values, basis),
            Linearization(values, normals),
            is_independent,
        )

    def project(self, v: Vector) -> Vector:
        """Return Π·v = v − N·Q·v, which is in the tangent space."""
        return vector.subtract(v, self.normals.multiply_transposed(self.basis.multiply(v)))

    def project_transposed(self, v: Vector) -> Vector:
        """Return Πᵀ·v."""
        return vector.subtract(v, self.basis.multiply_transposed(self.normals.multiply(v)))

    def project_rows(self, rows: Array) -> Array:
        """Apply `project` to each flat vector in `rows`."""
        basis, normals = self.basis.flatten_jacobian(), self.normals.flatten_jacobian()
        return rows - contract(contract(rows, basis.T), normals)

    def project_orthogonally(self, flat: Array) -> Array:
        """Return the vector of the tangent space that is nearest to `flat`."""
        basis = self.basis.flatten_jacobian()
        return flat - contract(xp.solve(self._compute_basis_gram(), contract(basis, flat)), basis)

    def _compute_basis_gram(self) -> Array:
        padding = xp.diag((~self.is_independent).astype(self.transform.dtype))
        return compute_gram_matrix(self.basis.jacobian, self.basis.jacobian) + padding

    def compute_log_volume(self) -> Array:
        """Return ½·log det of the covariance on the tangent space, less that of ∇²φ⁻¹."""
        return (xp.slogdet(self._compute_basis_gram())[1] + xp.slogdet(self.gram_inverse)[1]) / 2


def _orthonormalize(rows: HistoryBuffer) -> tuple[Array, Array]:
    """Return T for which the rows of T·`rows` are orthonormal or zero, and which are not zero.

    A Gram matrix resolves singular values only down to √ε. A second pass extends that to about ε.
    """
    gram = compute_gram_matrix(rows, rows)
    eps = xp.finfo(gram.dtype).eps
    scales = xp.where(xp.diag(gram) > 0, xp.rsqrt(xp.diag(gram)), 0)
    eigenvalues, eigenvectors = xp.linalg.eigh(gram * scales[:, None] * scales[None])
    min_eigenvalue = 16 * eps * xp.maximum(eigenvalues[-1], 1)
    first = (
        xp.rsqrt(xp.maximum(eigenvalues, min_eigenvalue))[:, None] * eigenvectors.T * scales[None]
    )

    rows = tuple(contract(first, block) for block in rows)
    eigenvalues, eigenvectors = xp.linalg.eigh(compute_gram_matrix(rows, rows))
    is_independent = eigenvalues > 256 * eps
    second = xp.where(is_independent, xp.rsqrt(eigenvalues), 0)[:, None] * eigenvectors.T
    return contract(second, first), is_independent


class ConstrainedOutput(NamedTuple):
    """The quantities at x(z) whose derivatives a result has."""

    x: Vector
    gradient: Vector
    multipliers: Array
    aux: PartitionedTree


@pytree_dataclass
class ReducedObjective:
    """φ, with the methods of an `Objective`. Its aux is a `ConstrainedOutput`.

    Attributes:
        objective: f.
        constraints: c and its limits.
        space: The tangent space at the solution.
        multipliers: λ, for the function that is minimized.
        is_active: The mask of the constraints that hold as equalities.
        bounds: The lower and upper bounds on x.
        layout: Maps block vectors to the variables.
        sign: −1 when maximizing.
    """

    objective: Objective
    constraints: TracedConstraints
    space: TangentSpace
    multipliers: Array
    is_active: Array
    bounds: tuple[Vector, Vector]
    layout: Layout = static_field()
    sign: int = static_field()

    @staticmethod
    def from_solution(
        options: ResolvedOptions, objective: Objective, state: State, linearization: Linearization
    ) -> ReducedObjective:
        """Build φ for the solve that ended in `state`, with `linearization` at its point."""
        constraints, multipliers = options.constraints, state.iteration.multipliers[0]
        assert constraints is not None
        is_active = (multipliers != 0) | (constraints.lower == constraints.upper)
        diagonal = options.build_algorithm().hessian.estimate_inverse_diagonal(
            state.iteration.hessian
        )
        scales = ActiveSet.from_solution(options, state).mask_fixed(
            vector.map_blocks(xp.sqrt, diagonal)
        )
        space = TangentSpace.from_jacobian(linearization, is_active, scales)
        lower, upper, _, _ = options.pack_constraints()
        return ReducedObjective(
            objective,
            constraints,
            space,
            multipliers,
            is_active,
            (lower, upper),
            state.layout,
            state.sign,
        )

    def get_output_shapes(self) -> tuple[jax.ShapeDtypeStruct, PartitionedTree]:
        return self.objective.get_output_shapes()

    @property
    def is_blocked(self) -> Array:
        """The mask of the active constraints that depend on no free variable."""
        return self.is_active & jnp.all(self.space.transform == 0, axis=0)

    def compute_residual(self, fixed_leaves: list[Any], x: Vector) -> Array:
        """Return r(x), with zeros for the inactive constraints."""
        constraints = self.constraints
        values = constraints.compute_values(self.layout, fixed_leaves, x, self.is_active)
        limits = jnp.where(self.multipliers < 0, constraints.upper, constraints.lower)
        return jnp.where(self.is_active, values - limits, 0)

    def evaluate(
        self, variables: list[Array], fixed_leaves: list[Any]
    ) -> tuple[Array, list[Array], ConstrainedOutput]:
        """Return φ and its gradient, with the caller's sign."""
        layout, space = self.layout, self.space
        compute_residual = functools.partial(self.compute_residual, fixed_leaves)
        z = vector.promote_dtype(layout.cast_and_pack(variables))
        residual, pull_back_at_z = jax.vjp(compute_residual, z)
        residual = contract(space.transform, residual)
        x = vector.subtract(z, space.normals.multiply_transposed(residual))
        x = vector.map_blocks(
            lambda x, lower, upper: x + stop_gradient(jnp.clip(x, lower, upper) - x),
            x,
            *self.bounds,
        )
        value, gradients, aux = self.objective.evaluate(layout.unpack(x), fixed_leaves)
        gradient = pack_gradient(layout, gradients, self.sign)
        final_residual, pull_back_at_x = jax.vjp(compute_residual, x)
        lagrangian_gradient = vector.subtract(gradient, pull_back_at_x(self.multipliers)[0])

        normal_gradient = space.normals.multiply(lagrangian_gradient)
        weighted_residual = contract(space.gram_inverse, residual)
        (correction,) = pull_back_at_z(
            contract(weighted_residual - normal_gradient, space.transform)
        )
        penalty = jnp.sum(residual * weighted_residual) / 2 - jnp.sum(
            self.multipliers * final_residual
        )
        multipliers = self.multipliers + contract(normal_gradient, space.transform)
        return (
            value + self.sign * penalty,
            unpack_gradient(
                layout, vector.map_blocks(jnp.add, lagrangian_gradient, correction), self.sign
            ),
            ConstrainedOutput(x, gradient, multipliers, aux),
        )


def reduce_objective(options: ResolvedOptions, objective: Objective, state: State) -> Any:
    """Return φ for the solve that ended in `state`, or `objective` if it has no constraints."""
    if options.constraints is None:
        return objective
    if options.constraints.functions is None:
        raise ValueError(
            "A pickle does not store the functions of the constraints. Solve again from result.x, "
            "with warm_start=result."
        )
    linearization = state.iteration.current.constraints
    if is_traced(state):  # Higher derivatives need J as a function of the inputs.
        linearization = options.constraints.linearize(
            state.layout, state.fixed_leaves, state.point.x
        )
    return ReducedObjective.from_solution(options, objective, state, linearization)


@pytree_dataclass
class TangentInverse:
    """The `InverseHessian` Π·∇²φ⁻¹·Πᵀ, which is that of the Lagrangian on the tangent space."""

    inverse: InverseHessian
    space: TangentSpace

    def solve(self, v: Vector) -> Vector:
        return self.space.project(self.inverse.solve(self.space.project_transposed(v)))

    def apply_root(self, z: Vector) -> Vector:
        return self.space.project(self.inverse.apply_root(z))

    def compute_diagonal(self) -> Vector:
        like = tuple(rows[0] for rows in self.space.basis.jacobian)
        if isinstance(self.inverse, DenseInverse):
            root = self.space.project_rows(self.inverse.root)
            return vector.split_into_blocks(xp.sum(xp.square(root), axis=0), like)
        # Πᵀ·∇²φ·N = 0, so the normal part of ∇²φ⁻¹ is N·Q·∇²φ⁻¹.
        solved = self.inverse.solve_rows(self.space.basis.flatten_jacobian())
        normal_part = xp.sum(self.space.normals.flatten_jacobian() * solved, axis=0)
        diagonal = vector.subtract(
            self.inverse.compute_diagonal(), vector.split_into_blocks(normal_part, like)
        )
        return vector.map_blocks(lambda d: xp.maximum(d, 0), diagonal)

    def solve_rows(self, rows: Array) -> Array:
        basis, normals = self.space.basis.flatten_jacobian(), self.space.normals.flatten_jacobian()
        projected = rows - contract(contract(rows, normals.T), basis)
        return self.space.project_rows(self.inverse.solve_rows(projected))

    def map_solves(self, function: Callable[[Array], PyTree], inputs: Array) -> PyTree:
        return self.inverse.map_solves(function, inputs)
