"""Cores that stand in for a board."""
