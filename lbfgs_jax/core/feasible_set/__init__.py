"""Feasible sets, which define the allowed points, the search direction and stationarity.

`protocol.py` defines the interface. `unconstrained.py`, `box.py` (bounds) and `orthant.py`
(an L1 penalty) implement it. `cauchy_point.py` and `subspace_step.py` compute the L-BFGS-B step.
"""
