"""Measured logs."""
