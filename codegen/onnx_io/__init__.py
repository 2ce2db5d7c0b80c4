"""ONNX in and out."""

from .interpreter import supported_operations
from .model_file import load_model
from .reader import OnnxReader, Reading, read_onnx
from .writer import to_onnx

__all__ = ["OnnxReader", "Reading", "load_model", "read_onnx", "supported_operations", "to_onnx"]
