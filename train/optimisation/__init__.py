"""Optimisers that identification and design share."""
