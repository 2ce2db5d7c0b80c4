"""Runs things: the four runners of a program, plants and logs.

Names are loaded on first use, since a compile needs none of the libraries behind plants and logs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
