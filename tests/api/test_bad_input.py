"""Invalid arguments raise immediately, with a message that names the cause or the fix."""

import jax.numpy as jnp
import numpy as np
import pytest

import lbfgs_jax as lj
from tests.problems import rosenbrock_2d

X0 = np.zeros(2)
defer_minimize = lambda **options: lambda: lj.minimize(rosenbrock_2d, X0, **options)

# Each dictionary maps a regular expression for the message to the call that raises it.
TYPE_ERRORS = {
    "has_aux=True": lambda: lj.minimize(lambda x: (rosenbrock_2d(x), x), X0),
    "not a NoneType": lambda: lj.minimize(lambda x: None, X0),
    "not complex128": lambda: lj.minimize(lambda x: rosenbrock_2d(x) * 1j, X0),
    "not int": lambda: lj.minimize(lambda x: jnp.sum(x > 0), X0),
    r"must return \(value, aux\)": defer_minimize(has_aux=True),
    r"must return \(value, gradient\)": defer_minimize(value_and_grad=True),
    "cannot trace fun": lambda: lj.minimize(lambda x: float(np.sum(np.asarray(x) ** 2)), X0),
    "fun must be a function": lambda: lj.minimize(X0, rosenbrock_2d),
    "method must be a name or an instance": defer_minimize(method=lj.LBFGS),
    "frozen must be boolean": defer_minimize(frozen=[0, 1]),
    "callback must be a function": defer_minimize(callback=3),
    "warm_start must be a Result": defer_minimize(warm_start=X0),
    "line_search must be": lambda: lj.LBFGS(line_search="zoom"),
    "state must be a State": lambda: lj.Solver(rosenbrock_2d).step(X0),
}
VALUE_ERRORS = {
    r"shape \(2,\).*jnp.sum": lambda: lj.minimize(lambda x: x, X0),
    r"gradient must be an array of shape \(2,\)": lambda: lj.minimize(
        lambda x: (rosenbrock_2d(x), x[:1]), X0, value_and_grad=True
    ),
    "nothing to optimize": lambda: lj.minimize(rosenbrock_2d, []),
    "not frozen": defer_minimize(frozen=True),
    "Unknown method 'newton'": defer_minimize(method="newton"),
    "gtol must be a scalar": defer_minimize(gtol=-1),
    "ftol must be a scalar": defer_minimize(ftol=np.nan),
    "xtol must be a scalar": defer_minimize(xtol="1e-6"),
    "maxiter must be an integer": defer_minimize(maxiter=2.5),
    "maxfun must be an integer of at least 1": defer_minimize(maxfun=0),
    r"frozen has shape \(3,\)": defer_minimize(frozen=[True, False, True]),
    "frozen must be one value, or a pytree prefix": defer_minimize(frozen={"a": True}),
    "x_scale.1. must be positive": defer_minimize(x_scale=[1, 0]),
    r"warm_start has the variables \(x: float64\[3\]": lambda: lj.minimize(
        rosenbrock_2d, X0, warm_start=lj.Solver().init(np.zeros(3))
    ),
    "Use the same method": lambda: lj.minimize(
        rosenbrock_2d, X0, method="lbfgs", warm_start=lj.Solver(method="sr1").init(X0)
    ),
    "memory must be an integer": lambda: lj.LBFGS(memory=0),
    "scaling must be one of": lambda: lj.LBFGS(scaling="diag"),
    "c2 must be a number above": lambda: lj.Zoom(c1=0.3, c2=0.2),
    "preconditioner's output": defer_minimize(method=lj.LBFGS(preconditioner=jnp.sum)),
    "Use ask and tell": lambda: lj.Solver().step(lj.Solver().init(X0)),
    "grad must be an array": lambda: lj.Solver().tell(lj.Solver().init(X0), 1.0, np.zeros(3)),
}
MEMORY_ERRORS = {
    "GiB.*Lower the memory": defer_minimize(method=lj.LBFGS(memory=10**8)),
}
INVALID_CALLS = {TypeError: TYPE_ERRORS, ValueError: VALUE_ERRORS, MemoryError: MEMORY_ERRORS}


@pytest.mark.parametrize(
    ("error_type", "message"),
    [(error_type, message) for error_type, calls in INVALID_CALLS.items() for message in calls],
)
def test_invalid_input_raises_descriptive_error(error_type, message):
    with pytest.raises(error_type, match=message) as exception_info:
        INVALID_CALLS[error_type][message]()
    assert exception_info.type is error_type


@pytest.mark.parametrize("name", ["LBFGS", "l-bfgs", "L-BFGS-B", "Auto"])
def test_minimize_accepts_method_aliases(name):
    assert lj.minimize(rosenbrock_2d, X0, method=name, maxiter=1e3, maxfun=np.inf).success
