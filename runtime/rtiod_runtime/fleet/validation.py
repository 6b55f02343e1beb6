"""Checks that a change from a pack or from the fleet fits the receiving model."""

import numpy as np

from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.object_gallery import validate_payload
from rtiod_runtime.model_store.change import Change
from rtiod_runtime.model_store.embeddings import Origin


def validate_change(model: ModelState, change: Change, name: str) -> None:
    """Raise RtiodError if `model` cannot use `change`. `name` identifies the change in the message."""
    expected_id, actual_id = model.manifest.embedding_id, change.header.embedding_id
    if actual_id != expected_id:
        cause = f"is from another base model ({actual_id[:16]}, not {expected_id})"
        raise RtiodError(f"{name} {cause}; copy one model to all vehicles, or use `rtiod pack --pictures`")
    if embeddings := change.embeddings:
        if embeddings.vectors.shape[1] != _get_embedding_width(model):
            raise RtiodError(f"{name} is malformed (its embeddings do not fit their base model)")
        if model.log.base.embeddings and Origin.base in embeddings.origins:
            raise RtiodError(f"{name} is malformed (it would change the catalogue)")
    for payload in change.object_payloads:
        validate_payload(payload, name)


def _get_embedding_width(model: ModelState) -> int:
    if model.embeddings:
        return model.embeddings.vectors.shape[1]
    return model.network.detector.compute_queries(np.zeros((64, 64, 3), np.uint8)).embeddings.shape[1]
