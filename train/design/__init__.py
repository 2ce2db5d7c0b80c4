"""The design of controllers."""
