from .errors import CheckError, InputError

__all__ = ["CheckError", "InputError"]
