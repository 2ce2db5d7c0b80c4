"""From a plant model to a checked controller, with no tuning."""
