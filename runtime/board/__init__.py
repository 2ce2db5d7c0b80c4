"""A real board, over a serial port."""
