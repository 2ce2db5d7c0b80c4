"""What a controller was designed for. It travels in the controller's ONNX, so a later compile has it too."""

from __future__ import annotations

import base64
import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import onnx
from google.protobuf.message import DecodeError

from ...blocks import PlantModel
from ...codegen import InputError, to_onnx

METADATA_KEY, VERSION = "trimtab.control", 1

Sides = tuple[float | None, float | None]


@dataclass(frozen=True)
class ControlLoop:
    """Names are the log's, and values are physical.

    set_points, disturbances: for each, the range in which the loop was checked.
    centre: values of those that the commands can hold.
    limits, rates, response, delay: the goals.
    model: the plant as ONNX, in base64. `commands`, `feedback` and `noise` are the roles of its signals.
    """

    law: str
    set_points: dict[str, tuple[float, float]]
    disturbances: dict[str, tuple[float, float]]
    centre: dict[str, float]
    limits: dict[str, Sides]
    rates: dict[str, float]
    response: float | None
    delay: int
    commands: list[str]
    feedback: dict[str, str]
    noise: dict[str, float]
    model: str

    @staticmethod
    def encoded(plant: PlantModel) -> str:
        model = to_onnx(replace(plant.program, entries={"step": plant.program.step}))
        return base64.b64encode(model.SerializeToString(deterministic=True)).decode()

    @cached_property
    def plant(self) -> PlantModel:
        try:
            model = onnx.load_model_from_string(base64.b64decode(self.model))
        except (ValueError, TypeError, DecodeError):
            raise InputError("the plant that the controller carries is damaged. Design it again.") from None
        return PlantModel(model, commands=self.commands, feedback=self.feedback, noise=self.noise)

    def attach_to(self, model: onnx.ModelProto) -> None:
        model.metadata_props.add(key=METADATA_KEY, value=json.dumps({"version": VERSION, **asdict(self)}))

    @classmethod
    def of(cls, model: onnx.ModelProto) -> ControlLoop | None:
        """None for a model that `trimtab control` did not write."""
        text = next((item.value for item in model.metadata_props if item.key == METADATA_KEY), None)
        if text is None:
            return None
        try:
            fields = dict(json.loads(text))
            if (version := fields.pop("version")) == VERSION:
                for key in "set_points", "disturbances":
                    fields[key] = {name: (float(low), float(high)) for name, (low, high) in fields[key].items()}
                return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InputError(f"the model's '{METADATA_KEY}' metadata is damaged. Design it again.") from None
        raise InputError(f"the controller's metadata has version {version}. Upgrade trimtab to read it.")

    def usage(self, name: str, entries: Collection[str]) -> dict[str, list[str]]:
        """By entry, the paragraphs that tell firmware how to call it."""
        disturbances = ", then the measured disturbances" * bool(self.disturbances)
        late = f"{self.delay} sample{'s' * (self.delay != 1)} after" if self.delay else "at the instant of"
        checked = (self.set_points | self.disturbances).items()
        ranges = "; ".join(f"{signal} from {low:.5g} to {high:.5g}" for signal, (low, high) in checked)
        has_spare = len(self.commands) > len(self.set_points)
        spare = " There are more commands than set points, so it then shares the work out anew, gradually." * has_spare
        usage = {
            "step": [
                f"Call once a sample. `in` is the measured outputs, then the set points{disturbances}. `out` is the "
                f"commands, within their limits. The arrays must not overlap. On {name.upper()}_INVALID_INPUT, keep "
                "the last commands.",
                f"The {self.law} law was designed for commands that act {late} their measurement. The first call "
                "starts from the commands that, in the model, hold what is measured.",
                f"The design checked the loop, on its model, with {ranges}.",
            ],
            "manual": [
                f"While an operator or another law drives the plant, call this once a sample in place of {name}_step. "
                f"`in`, from {name}_encode_manual, is what {name}_step takes and then the commands that are being "
                f"applied. The next {name}_step goes on from those commands, with no bump if the set points are the "
                "measurements." + spare
            ],
        }
        return {entry: paragraphs for entry, paragraphs in usage.items() if entry in entries}
