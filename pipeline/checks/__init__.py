"""Checks of the import against onnxruntime, and of the C against the exact reference."""
