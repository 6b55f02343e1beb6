"""Stores the result of a `calib` command as a new version, which `rollback` undoes."""

from rtiod_runtime.errors import BusyError
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import Manifest, Provenance
from rtiod_runtime.model_store.version import Version


def store_calibration(directory: ModelDirectory, parent: Version, manifest: Manifest, source: str) -> Version:
    """Add a copy of `parent` with `manifest`, and make it current."""
    provenance = Provenance(action="calibrate", source=source)
    with directory.lock_for_writing():
        if directory.read_current_number() != parent.number:
            raise BusyError(f"{directory.path} got another current version meanwhile; run the command again")
        return directory.add_copy(
            parent.path, manifest.model_copy(update={"parent": parent.number, "provenance": provenance})
        )
