"""Implicit derivatives of a solution, and the exact Hessian that they share with `laplace`."""
