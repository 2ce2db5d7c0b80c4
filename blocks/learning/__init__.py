"""Learners, and the models that learn on the device."""
