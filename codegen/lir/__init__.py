"""The lowered form of a Program: its arithmetic, its statements, its exact evaluation and its storage."""
