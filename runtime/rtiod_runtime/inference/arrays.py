"""The operations that differ between NumPy, which serves, and torch, which traces the standalone graph."""

from collections.abc import Callable
from contextlib import ContextDecorator, ExitStack
from functools import partial
from threading import Lock
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from rtiod_runtime.inference.detections import compute_pairwise_iou

Array = Any  # a NumPy array or a torch tensor


class _BlasThreadLimit(ContextDecorator):
    """Limits BLAS, a process-wide setting, to one thread while any thread is inside this context.

    Further BLAS threads would keep spinning after a product, and compete with the network's own.
    """

    def __init__(self) -> None:
        self._controller = ThreadpoolController().select(user_api="blas")
        self._lock, self._depth, self._limits = Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._limits.enter_context(self._controller.limit(limits=1))
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._limits.close()


single_threaded_blas = _BlasThreadLimit()


class ArrayLibrary(NamedTuple):
    xp: ModuleType
    matmul: Callable[[Array, Array], Array]
    top_k: Callable[[Array, int], tuple[Array, Array]]  # the highest values in descending order, and their indices
    pairwise_iou: Callable[[Array, Array], Array]
    # The length of the prefix that holds every true entry of a mask. A static graph returns the whole length.
    count_leading: Callable[[Array], int]
    # Of values [Q, N], the maxima [Q, S] of the runs of columns that begin at the given S indices.
    segment_max: Callable[[Array, np.ndarray], Array] = partial(np.maximum.reduceat, axis=1)


def _select_top_k(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    index = np.sort(np.argpartition(-values, count)[:count]) if count < len(values) else np.arange(len(values))
    index = index[np.argsort(-values[index], kind="stable")]
    return values[index], index


def _count_leading(mask: np.ndarray) -> int:
    return int(np.flatnonzero(mask).max(initial=-1)) + 1


NUMPY = ArrayLibrary(np, single_threaded_blas(np.matmul), _select_top_k, compute_pairwise_iou, _count_leading)
