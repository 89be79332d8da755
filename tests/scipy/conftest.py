import jax
import pytest

from lbfgs_jax.scipy import bfgs, lbfgsb


@pytest.fixture(autouse=True)
def disable_x64():
    """Use JAX's default precision, under which the adapter must still compute in float64."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(params=[lbfgsb, bfgs])
def method(request):
    return request.param
