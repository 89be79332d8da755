"""Layer 5: the array primitives, block vectors and control flow of the algorithm."""
