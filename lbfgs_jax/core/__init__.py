"""Layer 4: the iteration and its four parts. It never calls the objective, or JAX directly."""
