"""Opens the plant that a controller is to be designed for."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....blocks import PlantModel
from ....codegen import InputError, load_model, metadata_of
from ....pipeline.builds.control_loop import ControlLoop


def open_plant(source: Any, disturbances: Sequence[str]) -> PlantModel:
    """A file's faults are told in the command's terms, since its user has no `PlantModel` to mend them with."""
    if isinstance(source, str | Path):
        path, source = source, load_model(source)
        metadata = metadata_of(source)
        if ControlLoop.of(source):
            raise InputError(f"'{path}' is a controller, not a plant. Give the model that trimtab fit wrote.")
        if not metadata.get("entries", {}).get("step", {}).get("updates"):
            raise InputError(
                f"'{path}' has no state that trimtab knows of, so it is no model of a plant's dynamics. Give one from "
                "trimtab fit, or in Python a PlantModel that names its `feedback`."
            )
        if not metadata.get("sample_time"):
            raise InputError(f"'{path}' has no sample time. Fit it again, with a time column or --sample-time.")
    names = [disturbances] if isinstance(disturbances, str) else list(disturbances)
    plant = PlantModel(source, disturbances=names or None)
    _ = plant.states, plant.sample_time  # which raise if there is none, before any time is spent
    return plant
