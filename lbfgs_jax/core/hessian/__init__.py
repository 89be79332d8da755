"""Quasi-Newton approximations B of the Hessian, and H of its inverse.

`protocol.py` defines the interface, `HessianApproximation`. It has two kinds of implementation:

- Limited-memory: `lbfgs.py` has the two-loop recursion for H·v, and `compact.py` has B.
  `adaptive_lbfgs.py` adds a long history and self-scaling.
- Dense: `broyden.py`, `cholesky.py`, `diagonal_bfgs.py` and `sr1.py` have one update formula each,
  on the base class in `dense.py`.

To add an update formula, subclass `DenseApproximation` in a new module here (`sr1.py` is the
shortest example), and return it from the `build_hessian` of a `Method` in `lbfgs_jax/methods.py`.
"""
