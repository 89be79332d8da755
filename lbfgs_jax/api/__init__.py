"""Layer 1: the public functions and classes that `lbfgs_jax` exports."""
