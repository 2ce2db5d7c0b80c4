"""Experiment design, fitting and export. Names load on first use, because most of them need PyTorch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
