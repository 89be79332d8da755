"""Observation and interruption of a running solve: callbacks, progress bars, traces and Ctrl-C."""
