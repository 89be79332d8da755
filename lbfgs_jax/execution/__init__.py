"""Layer 2: the loops that evaluate the objective and run the iteration."""
