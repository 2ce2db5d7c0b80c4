"""One short script for each `trimtab demo`."""

from .catalogue import DEMOS, run_demo

__all__ = ["DEMOS", "run_demo"]
