"""Carries what one build has learned into another build of the same model, from their lowered programs alone."""

from .members import converted_blob
from .weights import carried_weights

__all__ = ["carried_weights", "converted_blob"]
