"""The microwave oven's demo."""
