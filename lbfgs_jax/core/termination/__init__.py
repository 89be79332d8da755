"""When a solve ends: the caller's tolerances or the default test, and the detection of stalls."""
