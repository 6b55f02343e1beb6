"""The options of one update."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from rtiod.continual.methods import DEFAULT_METHODS, Method, Methods, Mode
from rtiod.training.clock import Clock, create_cpu_clock, create_wall_clock
from rtiod_runtime.errors import RtiodError

DEFAULT_STEPS = {Mode.branch: 900, Mode.full: 4500}


@dataclass
class UpdateOptions:
    """Without `seconds` or `steps`, an update does a fixed amount of work, whatever the machine's load."""

    mode: Mode = Mode.quick
    methods: Methods = DEFAULT_METHODS[Mode.quick]
    seconds: float | None = None  # for the whole update, by `clock`
    steps: int | None = None
    partial: bool = False  # the frames may hold unlabelled objects of the taught classes
    tree: Path | None = None
    seed: int = 0
    background: bool = False  # a long update runs at a lower process priority
    clock: Clock = field(init=False)

    def __post_init__(self) -> None:
        if self.seconds is not None and not 0 < self.seconds < math.inf:
            raise RtiodError(f"cannot learn for {self.seconds / 60:g} minutes; give a number above 0")
        if self.steps is not None and (self.steps < 1 or self.seconds):
            raise RtiodError(f"cannot learn for {self.steps} steps; give a number above 0, and no --minutes beside it")
        self.clock = create_cpu_clock() if self.background else create_wall_clock()

    @property
    def trains_network(self) -> bool:
        return self.mode in (Mode.branch, Mode.full)


def parse_mode_and_methods(mode: str, methods: Iterable[str] | None) -> tuple[Mode, Methods]:
    try:
        return Mode(mode), DEFAULT_METHODS[Mode(mode)] if methods is None else frozenset(map(Method, methods))
    except ValueError as error:
        raise RtiodError(f"{error}; `rtiod learn --help` lists the choices") from None
