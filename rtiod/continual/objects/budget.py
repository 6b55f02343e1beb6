"""How much work an update spends on the general network's classes."""

import math
import time
from typing import NamedTuple

from rtiod.continual.methods import Mode
from rtiod.continual.options import DEFAULT_STEPS, UpdateOptions
from rtiod.training.clock import Clock

_EMBEDDING_FRACTION = 0.65  # of a budget in minutes; fitting and the acceptance test take the rest


class FitBudget(NamedTuple):
    is_augmented: bool = False  # whether a large set gets further views, as a small one does
    step_count: int | None = None  # of each hidden layer; by default it follows the number of boxes
    deadline: float = math.inf  # by `clock`; after it, images are embedded only until every class has a box
    clock: Clock = time.monotonic

    @classmethod
    def from_options(cls, options: UpdateOptions, time_fraction: float = 1) -> "FitBudget":
        """`time_fraction` is the part of `options.seconds` that these classes get."""
        is_full = options.mode is Mode.full
        step_count = (options.steps or DEFAULT_STEPS[Mode.full]) if is_full else None
        deadline = _EMBEDDING_FRACTION * time_fraction * (options.seconds or math.inf)
        return cls(is_full, step_count, deadline, options.clock)


INSTANT_BUDGET = FitBudget()
