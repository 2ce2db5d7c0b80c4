"""A compiled program, and the folder that stores it."""
