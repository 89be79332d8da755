"""Batches of independent problems: the executor behind `minimize_batch` and `vmap` of a solve."""
