"""Adaptive envelope protection."""
