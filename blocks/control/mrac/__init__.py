"""Model-reference adaptive control."""
