"""The learners, by name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ...codegen import InputError
from .base import Learner
from .ekf import Ekf
from .gradient_descent import Momentum, Window

METHODS: dict[str, type[Ekf | Momentum | Window]] = {kind.method: kind for kind in (Ekf, Momentum, Window)}


def learner_from(given: Learner | str | Mapping[str, Any]) -> Learner:
    """From a method's name, or from its settings with the name under "method"."""
    if isinstance(given, Learner):
        return given
    settings = dict(given) if isinstance(given, Mapping) else {"method": given}
    method = settings.pop("method", None)
    if method not in METHODS:
        raise InputError(f"there is no learner '{method}'. Choose one of {', '.join(METHODS)}.")
    offered = [field.name for field in fields(METHODS[method]) if field.init]
    if unknown := [name for name in settings if name not in offered]:
        raise InputError(f"the {method} learner has no setting '{unknown[0]}'. It takes {', '.join(offered)}.")
    return METHODS[method](**settings)
