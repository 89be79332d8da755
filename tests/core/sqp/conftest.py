import pytest

from lbfgs_jax.execution import host


@pytest.fixture(autouse=True)
def stay_on_host(monkeypatch):
    """Many solves share one program here, and compiling it would take longer than all of them."""
    monkeypatch.setattr(host, "MAX_HOST_NFEV", 10**9)
