"""Closed loops, and campaigns of them."""
