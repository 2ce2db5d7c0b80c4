"""The flight demos."""
