"""From a log to a fitted model."""
