"""Step strategies: the line searches, each a state machine over scalars, and the trust region."""
