"""Bare-metal images."""
