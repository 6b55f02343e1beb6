"""The result of an update function, before the acceptance test."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import JsonValue

from rtiod.data.dataset import LabelledImage
from rtiod_runtime.acceptance.comparison import Comparison
from rtiod_runtime.acceptance.state import ModelState


@dataclass(frozen=True)
class Update:
    state: ModelState
    comparisons: list[Comparison]  # with the parent, on the update's own data
    frames: list[LabelledImage]  # that it learned from, for the replay memory
    warnings: Sequence[str] = ()
    details: dict[str, JsonValue] = field(default_factory=dict)  # for the version's provenance
