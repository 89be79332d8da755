"""Problem set-up: convert the caller's pytrees, options and objective to inputs of the core."""
