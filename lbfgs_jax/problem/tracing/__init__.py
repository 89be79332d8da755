"""Trace the caller's functions to jaxprs. No other package reads or builds a jaxpr."""
