"""The two ways that a command fails."""


class InputError(ValueError):
    """Something the user supplied cannot be used. The message names the cause and a remedy."""


class CheckError(Exception):
    """The input was usable, but a check or a tolerance was not met."""
