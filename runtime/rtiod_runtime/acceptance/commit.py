"""Stores an evaluated update as a new version, and makes it current if it was accepted."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from rtiod_runtime.acceptance.best_results import BestResults
from rtiod_runtime.acceptance.report_page import render_report_page
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.errors import ExitStatus, RtiodError
from rtiod_runtime.inference.object_gallery import OBJECTS_FILE
from rtiod_runtime.model_store.change_storage import write_change_log
from rtiod_runtime.model_store.directory import ModelDirectory, link_or_copy_file
from rtiod_runtime.model_store.embeddings import EMBEDDINGS_FILENAME
from rtiod_runtime.model_store.manifest import Provenance
from rtiod_runtime.model_store.replay_files import copy_replay_files
from rtiod_runtime.model_store.report import Report
from rtiod_runtime.model_store.retention import prune_versions
from rtiod_runtime.model_store.version import WEIGHTS_FILENAME, write_manifest


class UpdateRejectedError(RtiodError):
    """The update is stored, but is not current."""

    exit_status = ExitStatus.rejected

    def __init__(self, report: Report) -> None:
        super().__init__(
            f"version {report.version} was rejected because {report.reason} "
            f"(`rtiod rollback --to {report.version}` serves it anyway)"
        )
        self.report = report


def commit_update(
    directory: ModelDirectory,
    update: ModelState,
    report: Report | None,
    provenance: Provenance,
    write_replay: Callable[[Path], None] | None = None,
) -> Report:
    """Store `update` and its `report`, if any, and return the completed report. Requires the write lock.

    write_replay: writes the replay memory to the new version's path. By default the parent's is carried over.
    """
    with directory.stage_version() as staged_path:
        if write_replay:
            write_replay(staged_path)
        else:
            copy_replay_files(update.version, staged_path, update.classes, update.log)
        fields = {"parent": update.version.number, "provenance": provenance, **_write_parameters(staged_path, update)}
        write_manifest(staged_path, manifest := update.manifest.model_copy(update=fields))
        number, files = directory.get_next_number(), {}
        completed = (report or Report.create_untested(update.version, "")).model_copy(
            update={
                "version": number,
                "parent": manifest.parent,
                "model_id": manifest.model_id,
                "source": provenance.source,
                "created": provenance.created,
                "page": report and directory.get_report_path(number),
            }
        )
        if report:
            files[".json"] = completed.model_dump_json(exclude={"page"}).encode()
            files[".html"] = render_report_page(completed).encode()
        version = directory.add_version(staged_path, files)
    if not completed.reason:
        directory.make_current(version)
    if not completed.reason and any(row.found_best for row in completed.rows):
        best_results = BestResults.read(directory)
        best_results.record_results(completed.rows)
        best_results.write(directory)
    return completed.model_copy(update={"pruned_versions": prune_versions(directory)})


def _write_parameters(staged_path: Path, update: ModelState) -> dict[str, str | None]:
    """Write the weights, galleries and change log, and return the manifest's checksums of the last two."""
    if update.weights:
        (staged_path / WEIGHTS_FILENAME).write_bytes(update.weights)
    else:
        update.version.read_weights()  # raises if they are damaged, which must not spread to a new version
        link_or_copy_file(update.version.path / WEIGHTS_FILENAME, staged_path / WEIGHTS_FILENAME)
    checksums: dict[str, str | None] = {"changes_sha256": write_change_log(staged_path, update.log)}
    for field, filename, gallery in (
        ("embeddings_sha256", EMBEDDINGS_FILENAME, update.embeddings),
        ("objects_sha256", OBJECTS_FILE, update.objects),
    ):
        checksums[field] = None
        if gallery:
            (staged_path / filename).write_bytes(content := gallery.to_bytes())
            checksums[field] = hashlib.sha256(content).hexdigest()
    return checksums
