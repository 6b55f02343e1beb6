"""`rtiod init`: a new model directory from the starter or from published weights."""

from pathlib import Path

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.directory import STARTER_PATH, ModelDirectory, get_default_model_path
from rtiod_runtime.model_store.version import Version


def init(model: Path | None, source: str) -> Version:
    """`source` is "starter", an RT-DETR hub id, or a local directory in the hub's format."""
    directory = ModelDirectory(model or get_default_model_path())
    with directory.lock_for_writing():
        if directory.has_model:
            raise RtiodError(
                f"{directory.path} already holds a model; give --model a new directory, or delete this one"
            )
        if source == "starter":
            return directory.add_copy(STARTER_PATH)
        if (other := ModelDirectory(Path(source))).has_model:
            raise RtiodError(f"{other.path} is an rtiod model already; use it as --model, or copy the directory")

        # Only published weights need torch.
        from rtiod.models.pretrained.rtdetr_checkpoint import load_rtdetr_checkpoint
        from rtiod.versioning.publish import VersionDraft, publish

        version = publish(directory, VersionDraft(*load_rtdetr_checkpoint(source), action="import", source=source))
        directory.make_current(version)
        return version
