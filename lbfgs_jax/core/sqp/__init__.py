"""Sequential quadratic programming (SQP), for general constraints lower ≤ c(x) ≤ upper.

The Lagrangian is f − λᵀc, so a multiplier is positive at a lower limit and negative at an upper.
"""
