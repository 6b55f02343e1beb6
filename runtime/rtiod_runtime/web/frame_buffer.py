"""A ring buffer of each source's recent results, from which the page plays and pauses."""

from collections import deque

from rtiod_runtime.outputs.result import FrameResult

_MAX_TOTAL_BYTES = 96 << 20
_MAX_FRAMES_PER_SOURCE = 48
_MIN_INTERVAL_SECONDS = 0.075  # every second frame of a 25 Hz camera


class FrameBuffer:
    """Holds references to the pipeline's arrays, without copying. Without `keep_history`, holds one per source."""

    def __init__(self, source_count: int, keep_history: bool) -> None:
        self._results: list[deque[FrameResult]] = [deque() for _ in range(source_count)]
        self._bytes_per_source = _MAX_TOTAL_BYTES // max(source_count, 1) if keep_history else 0

    def add_result(self, result: FrameResult) -> None:
        results = self._results[result.frame.source]
        if not results or result.frame.captured - results[-1].frame.captured >= _MIN_INTERVAL_SECONDS:
            results.append(result)
            capacity = max(1, min(_MAX_FRAMES_PER_SOURCE, self._bytes_per_source // result.frame.pixels.nbytes))
            while len(results) > capacity:
                results.popleft()

    def get_results(self, source_index: int) -> list[FrameResult]:
        """Return a snapshot, oldest first. It is empty for an unknown `source_index`."""
        return list(self._results[source_index].copy()) if 0 <= source_index < len(self._results) else []
