"""The design of experiments and training sets."""
