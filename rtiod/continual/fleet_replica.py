"""Connects the fleet's acceptance test to the replay memory, which the runtime cannot read."""

from collections.abc import Collection

from rtiod_runtime.acceptance.comparison import Comparison
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.fleet.replica import DirectoryReplica
from rtiod_runtime.model_store.directory import ModelDirectory


def open_replica(directory: ModelDirectory, forced_ids: Collection[str] = ()) -> DirectoryReplica:
    return DirectoryReplica(directory, compare_network_classes, forced_ids)


def compare_network_classes(parent: ModelState, update: ModelState) -> list[Comparison]:
    """Compare on the replay memory, the only evidence for classes that the network itself scores."""
    if all(info.output is None for info in update.classes):
        return []
    # Imported here so that `serve` does not load the dataset readers for the starter.
    from rtiod.continual.replay.comparisons import compare_on_replay
    from rtiod.versioning.replay_memory import ReplayMemory

    return list(compare_on_replay(parent, update, ReplayMemory.read(parent.version, update.classes)))
