"""Benchmarks against optax, optimistix, jaxopt and SciPy. Run `python -m benchmarks`."""

import os

# SciPy's L-BFGS-B is fastest with one BLAS thread. This must be set before NumPy is imported.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import jax

jax.config.update("jax_enable_x64", True)
