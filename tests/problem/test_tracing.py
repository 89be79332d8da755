"""Calls outside `jit` reuse the compiled executable, and never use stale closure values."""

import gc
import types
import weakref

import chex
import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lbfgs_jax as lj
from lbfgs_jax.problem.executable_cache import MAX_CACHED_OBJECTIVES, jit_per_objective

X0 = np.zeros(3)


@pytest.mark.parametrize("convert", [jnp.array, float, np.float64])
def test_minimize_does_not_recompile_for_new_args_or_tolerances(convert, no_compilation):
    def solve(t):
        fun = lambda x, t: jnp.sum(jnp.logaddexp(x - t, t - x))
        return lj.minimize(fun, X0, (t,), gtol=1e-9 * float(t), maxiter=100 * int(t))

    first, *others = (convert(t) for t in (1, 2, 3))
    assert_allclose(solve(first).x, 1)
    with no_compilation():
        solutions = [solve(t).x for t in others]
    assert_allclose(solutions, [[2] * 3, [3] * 3])


@pytest.mark.parametrize("convert", [float, jnp.array, lambda t: np.full(3, t)])
@pytest.mark.parametrize("context", ["direct", "scan", "cond", "custom rule"])
def test_minimize_detects_mutated_closure_attribute(convert, context):
    settings = types.SimpleNamespace()

    def fun(x):
        squared_distance = lambda x: jnp.sum((x - settings.target) ** 2)
        if context == "scan":
            return jax.lax.scan(
                lambda total, _: (total + squared_distance(x), None), 0.0, length=2
            )[0]
        if context == "cond":
            return jax.lax.cond(x[0] > -9, squared_distance, jnp.sum, x)
        return (
            squared_distance(x)
            if context == "direct"
            else jnp.sum(jax.nn.relu(x) * 0) + squared_distance(x)
        )

    for target in (1.0, 2.0):
        settings.target = convert(target)
        assert_allclose(lj.minimize(fun, X0, gtol=1e-9).x, target)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_live_solver_and_result_do_not_hide_mutation_of_narrowed_array(shape):
    target, x0, results = np.ones(shape), np.zeros(2, np.float32), []
    solver = lj.Solver(lambda x: jnp.sum((x - target) ** 2))
    constraint = lj.NonlinearConstraint(lambda x: x - target, lower=0)
    with jax.enable_x64(False):
        for expected in (1, 2, 3):
            assert solver.init(x0).fun == 2 * expected**2
            results.append(lj.minimize(lambda x: x @ x, x0, constraints=constraint))
            np.testing.assert_allclose(results[-1].x, expected, rtol=1e-5)
            target += 1


def test_solver_detects_mutated_custom_jvp():
    factor = [1.0]
    square = jax.custom_jvp(lambda x: jnp.sum(x**2))
    square.defjvp(lambda x, dx: (square(*x), factor[0] * jnp.sum(x[0] * dx[0])))
    for factor[0] in (2.0, 3.0):
        assert_allclose(lj.Solver(square).init(X0 + 1).jac, factor[0])


def test_closure_arrays_are_not_recompiled_or_retained(no_compilation):
    def solve(target):
        return lj.minimize(lambda x: jnp.sum((x - target) ** 6 + (x - target) ** 2), X0).x

    first, second = jnp.ones(3), jnp.full(3, 2.0, float)
    reference = weakref.ref(first)
    solve(first)
    with no_compilation():
        solution = solve(second)
    assert_allclose(solution, 2)
    del first
    gc.collect()
    assert reference() is None


def test_minimize_supports_args_requiring_concrete_values():
    def fun(x, count, kind, weight, mask):
        target = jnp.arange(count) if kind == "ramp" and weight > 0 else 0
        return jnp.sum((x - target)[mask] ** 2)

    result = lj.minimize(fun, X0, (3, "ramp", 0.5, np.array([True, False, True])))
    assert_allclose(result.x, [0, 0, 2], atol=1e-9)


def test_integer_args_use_python_arithmetic():
    fun = lambda x, k, n: jax.lax.fori_loop(0, k, lambda _, a: a + (x - 10**-k * n * n) ** 2, 0.0)
    assert_allclose(lj.minimize(fun, 0.0, (2, 10**10)).x, 1e18)


def test_step_does_not_recompile_for_new_solver(no_compilation):
    make_solver = lambda t: lj.Solver(lambda x, t: jnp.sum(jnp.cosh(x - t)), t)
    make_solver(1.0).step(make_solver(1.0).init(X0))
    with no_compilation():
        solver = make_solver(2.0)
        state = solver.init(X0)
        for _ in range(20):
            state = solver.step(state)
    assert_allclose(state.x, 2)


def trace(fun, x0=X0, args=()):
    return lj.Solver(fun, args).build_inputs(x0, None).objective


def get_key(objective):
    return jax.tree.structure(objective)


@jax.jit
def evaluate(objective, x):
    value, (gradient,), _ = objective.evaluate([x], [])
    return value, gradient


def apply_custom_jvp(inner, x):
    function = jax.custom_jvp(inner)
    function.defjvp(lambda x, dx: (function(*x), jnp.vdot(jax.grad(inner)(*x), *dx)))
    return function(x)


def apply_custom_vjp(inner, x):
    function = jax.custom_vjp(inner)
    function.defvjp(lambda x: (function(x), x), lambda x, g: (g * jax.grad(inner)(x),))
    return function(x)


def apply_scan(inner, x):
    step = lambda carry, weight: (carry + weight * inner(x), inner(x * carry))
    carry, outputs = jax.lax.scan(step, 0.0, jnp.array([0.1, 0.2]), reverse=True)
    return carry + outputs[0]


def apply_while(inner, x):
    y = jax.lax.stop_gradient(x)
    limit = jax.lax.while_loop(lambda c: c < 3 * inner(y), lambda c: c + inner(y + 1) / 7, 0.0)
    return limit * jnp.sum(x)


CONTEXTS = {
    "direct": lambda inner, x: inner(x),
    "jit": lambda inner, x: jax.jit(lambda x: jax.jit(inner)(x) + jax.jit(inner)(2 * x))(x),
    "cond": lambda inner, x: sum(jax.lax.cond(x[0] * s > 0, inner, jnp.sum, x) for s in (1, -1)),
    "scan": apply_scan,
    "while": apply_while,
    "checkpoint": lambda inner, x: jax.checkpoint(inner)(x),
    "custom_jvp": apply_custom_jvp,
    "custom_vjp": apply_custom_vjp,
}


def create_objective(context, kind, t):
    target = t if kind == "float" else np.full(3, t)
    inner = lambda x: jnp.sum((x - target) ** 4)
    return lambda x: CONTEXTS[context](inner if kind == "float" else jax.jit(inner), x)


@pytest.mark.parametrize("kind", ["float", "array in jit"])
@pytest.mark.parametrize("context", CONTEXTS)
def test_closure_values_become_data(context, kind):
    x, keys = jnp.array([0.5, -1.0, 2.0]), []
    for t in (1.25, 2.5, 3.75, -0.5):
        fun = create_objective(context, kind, t)
        objective = trace(fun)
        keys.append(get_key(objective))
        with jax.enable_checks():
            chex.assert_trees_all_close(evaluate(objective, x), jax.value_and_grad(fun)(x))
    assert keys[1] == keys[2] == keys[3]


@pytest.mark.parametrize("context", ["scan", "custom_jvp", "custom_vjp"])
def test_second_derivatives_use_lifted_values(context):
    x = jnp.array([0.5, -1.0, 2.0])
    compute_hessian = jax.jit(jax.jacrev(lambda objective, x: evaluate(objective, x)[1], 1))
    for t in (1.25, 2.5, 3.75):
        fun = create_objective(context, "float", t)
        hessian = compute_hessian(trace(fun).prepare_for_differentiation(), x)
        assert_allclose(hessian, jax.jacrev(jax.grad(fun))(x))


def test_only_varying_literals_are_lifted():
    create = lambda t: trace(lambda x: jnp.sum(jnp.arctan(x / 3.0 - t) ** 2.0))
    first, second, repeated = create(1.0), create(2.0), create(1.0)
    assert jax.tree.leaves(first) == []
    assert jax.tree.leaves(second) == [2.0]
    assert get_key(repeated) == get_key(first)


def test_specialization_count_is_bounded():
    def create(weights):
        return trace(lambda x: sum(w * jnp.sum(jnp.sinh(x)) for w in weights.tolist()))

    assert len({get_key(create(weights)) for weights in np.eye(20)}) <= 5


def test_minimize_does_not_recompile_for_new_closure_float(no_compilation):
    solve = lambda t: lj.minimize(lambda x: jnp.sum(jax.nn.softplus(x - t) - x / 2), X0).x
    solve(1.0), solve(2.0)
    with no_compilation():
        solutions = [solve(t) for t in (3.0, 4.0)]
    assert_allclose(solutions, [[3] * 3, [4] * 3], rtol=1e-5)


def test_minimize_detects_mutated_array_in_inner_jit():
    data = np.zeros(3)
    for data[:] in (1.0, 2.0):
        assert_allclose(lj.minimize(jax.jit(lambda x: jnp.sum((x - data) ** 2)), X0).x, data)


def test_array_that_cannot_be_lifted_is_compared_by_value():
    data, keys = np.zeros(3), []
    for data[:] in (1.0, 2.0, 1.0):
        multiply = jax.jit(lambda v: v * data)
        fun = lambda x, multiply=multiply: jnp.sum(jax.scipy.sparse.linalg.cg(multiply, x)[0])
        objective = trace(fun)
        keys.append(get_key(objective))
        assert_allclose(evaluate(objective, X0 + 1)[0], 3 / data[0])
    assert keys[0] == keys[2] != keys[1]


def test_equation_context_is_part_of_key():
    def fun(x, is_partitionable):
        with jax.threefry_partitionable(is_partitionable):
            return jnp.sum(x * jax.random.normal(jax.random.key(0), (3,)))

    for flag in (True, False):
        assert_allclose(evaluate(trace(fun, args=(flag,)), X0)[1], jax.grad(fun)(X0, flag))


def test_diffrax_term_built_inside_objective_shares_key():
    def create(rate):
        def loss(k):
            term = diffrax.ODETerm(lambda t, y, _: -rate * k * y)
            return diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 1.0, 0.01, 1.0).ys[0]

        return trace(loss, 1.0)

    _, second, third = map(create, (1.5, 2.0, 3.0))
    assert get_key(second) == get_key(third)
    expected = np.exp(-3), -3 * np.exp(-3)
    assert_allclose(evaluate(third, jnp.float64(1)), expected, rtol=1e-2)


def create_nested_rule(factor, symbolic_zeros=False):
    """Return Σx²/2, with a rule that makes its second derivative `factor`."""
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda x, dx: (identity(*x), factor * dx[0]), symbolic_zeros=symbolic_zeros)
    function = jax.custom_jvp(lambda x: jnp.sum(x**2) / 2)
    function.defjvp(lambda x, dx: (function(*x), jnp.sum(identity(*x) * dx[0])))
    return function


def create_clipped_objective(limit):
    clip = jax.custom_vjp(lambda t: t)
    clip.defvjp(lambda t: (t, None), lambda _, g: (jnp.clip(g, -limit, limit),))
    return lambda x, t: jnp.sum((x - clip(t)) ** 2)


@pytest.mark.parametrize(
    "create",
    [
        lambda c: trace(create_nested_rule(c)),
        lambda c: trace(create_nested_rule(np.full(3, c))),
        lambda c: trace(jax.jit(create_nested_rule(c))),
        lambda c: trace(create_clipped_objective(c), args=(1.0,)),
    ],
    ids=["nested jvp", "array in rule", "rule in jit", "vjp of argument"],
)
def test_differentiation_key_depends_on_rules(create):
    objectives = [create(c) for c in (2.0, 3.0, 2.0)]
    assert len(set(map(get_key, objectives))) == 1
    keys = [get_key(objective.prepare_for_differentiation()) for objective in objectives]
    assert keys[0] == keys[2] != keys[1]


def test_differentiation_key_is_unique_for_rule_with_symbolic_zeros():
    objectives = [trace(create_nested_rule(2.0, symbolic_zeros=True)) for _ in range(2)]
    first, second = (get_key(o.prepare_for_differentiation()) for o in objectives)
    assert first != second


@pytest.mark.parametrize(
    "function",
    [
        jax.nn.relu,
        jax.nn.softplus,
        jax.nn.log_sigmoid,
        jax.nn.log_softmax,
        jax.scipy.special.log_ndtr,
        lambda x: jnp.logaddexp(x, 1),
        lambda x: jax.scipy.special.xlogy(x, x),
        lambda x: jnp.linalg.slogdet(jnp.diag(x))[1],
        lambda x: jnp.linalg.solve(jnp.diag(x), x),
    ],
)
def test_differentiation_key_is_shared_for_library_rules(function):
    objectives = [trace(lambda x: jnp.sum(function(x) ** 2)) for _ in range(2)]
    first, second = (get_key(o.prepare_for_differentiation()) for o in objectives)
    assert first == second


def test_executable_cache_evicts_least_recently_used_objective():
    traced_powers = []

    @jit_per_objective
    def record_trace(objective):
        traced_powers.append(power)

    for power in [2, 3, *range(4, MAX_CACHED_OBJECTIVES + 2), 2, 1000, 2, 3]:
        objective = trace(lambda x, power=power: jnp.sum(x**power))
        jax.eval_shape(lambda objective=objective: record_trace(objective))
    assert (traced_powers.count(2), traced_powers.count(3)) == (1, 2)
