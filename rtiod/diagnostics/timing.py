"""Times several runners in one process, interleaved, so that changes in the machine's speed affect all alike."""

import textwrap
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from rtiod_runtime.errors import RtiodError

Runner = Callable[[Any], object]
OWN_NAME = "rtiod"  # the prefix of the names of rtiod's own runners


class CheckResult(NamedTuple):
    detail: str
    milliseconds: Mapping[str, float] = {}


def benchmark_interleaved(runners: Mapping[str, Runner], inputs: Sequence[Any], rounds: int) -> dict[str, list[float]]:
    """Return each call's milliseconds, by runner. A runner must synchronise its device before it returns."""
    milliseconds: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            for item in inputs[: max(1, len(inputs) // 4)]:  # the previous runner's threads go idle meanwhile
                run(item)
            for item in inputs:
                start_time = time.perf_counter()
                run(item)
                milliseconds[name].append(1000 * (time.perf_counter() - start_time))
    return milliseconds


def compare_runners(
    factories: Mapping[str, Callable[[], Runner]], inputs: Sequence[Any], rounds: int, goal: float, note: str
) -> Iterator[CheckResult]:
    """Create each runner in turn, and yield the medians of all so far, with rtiod's best against the best baseline.

    A failing runner is reported and skipped. At the end, one of rtiod's fails the check; a baseline does not.
    """
    runners: dict[str, Runner] = {}
    own_failure = False
    for name, create_runner in factories.items():
        try:
            (run := create_runner())(inputs[0])
            runners[name] = run
        except Exception as error:  # each library raises its own types
            traceback.print_exc()
            note += f"; {name} did not run ({textwrap.shorten(str(error), 200)})"
            own_failure |= name.startswith(OWN_NAME)
        medians = {name: median(times) for name, times in benchmark_interleaved(runners, inputs, rounds).items()}
        ranking = sorted(medians, key=medians.__getitem__)
        own = next((name for name in ranking if name.startswith(OWN_NAME)), None)
        baseline = next((name for name in ranking if not name.startswith(OWN_NAME)), None)
        summary = "no baseline was timed"
        if own and baseline:
            summary = f"{medians[baseline] / medians[own]:.2f}× as fast as {baseline}, for a goal of {goal}×"
        yield CheckResult(f"{note}; {summary}", medians)
    if own_failure:
        raise RtiodError(note)
