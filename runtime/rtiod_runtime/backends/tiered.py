"""Two static graphs in place of one dynamic graph: a compact one, and a full one for crowded frames."""

import numpy as np

from rtiod_runtime.backends import Backend, ExportBackend, Queries
from rtiod_runtime.model_store.manifest import Manifest
from rtiod_runtime.utils.backend_config import BackendConfig

COMPACT_OUTPUTS = (*Queries._fields, "overflow")
COMPACT_QUERIES, COMPACT_CANDIDATES = 32, 256


def has_compact_variant(manifest: Manifest, config: BackendConfig) -> bool:
    """Whether the network's query count depends on the frame, while the backend needs static shapes."""
    min_queries = manifest.architecture.get("queries")
    fits = isinstance(min_queries, int) and min_queries < COMPACT_QUERIES
    return config.on_gpu and fits and bool(manifest.architecture.get("foveated"))


class TieredBackend:
    """Runs `compact`, and `full` only if that reports more candidates or queries than its static shapes hold."""

    def __init__(self, compact: ExportBackend, full: Backend) -> None:
        self._compact, self._full, self.resizes = compact, full, compact.resizes

    def __call__(self, image: np.ndarray) -> Queries:
        *outputs, overflow = self._compact.run(image)
        return self._full(image) if overflow.any() else Queries(*outputs)
