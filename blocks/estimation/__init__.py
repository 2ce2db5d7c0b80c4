"""Filters that estimate a plant's state."""
