"""`rtiod merge`: the union of a model's changes with those of packs, subject to the acceptance test."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rtiod.continual.fleet_replica import compare_network_classes
from rtiod.continual.learn import apply_update
from rtiod.continual.options import UpdateOptions
from rtiod.continual.pack import Pack, read_pack
from rtiod.continual.replay.exemplars import select_exemplar_crops
from rtiod.continual.replay.sources import compose_exemplar_frames
from rtiod.data.dataset import Dataset, LabelledImage
from rtiod.versioning.replay_memory import ReplayMemory
from rtiod_runtime.acceptance.commit import UpdateRejectedError, commit_update
from rtiod_runtime.acceptance.evaluate import evaluate_changes
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.fleet.validation import validate_change
from rtiod_runtime.model_store.catalogue import get_meaning_owners
from rtiod_runtime.model_store.change import Change, create_change
from rtiod_runtime.model_store.change_log import build_update
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.learned_state import BaseState, compute_learned_state
from rtiod_runtime.model_store.manifest import ClassInfo, Provenance
from rtiod_runtime.model_store.report import Report
from rtiod_runtime.model_store.retention import read_retention
from rtiod_runtime.model_store.update_status import publish_update_status
from rtiod_runtime.utils.files import get_display_name
from rtiod_runtime.utils.progress import console


def merge_packs(directory: ModelDirectory, paths: Sequence[Path], background: bool = False) -> Report:
    """Classes that cannot be merged as changes are then learned from the packs' crops, in a further version.

    Raises UpdateRejectedError if the result fails the acceptance test.
    """
    packs = sorted({pack.checksum: pack for pack in map(read_pack, paths)}.values(), key=lambda pack: pack.checksum)
    source = ", ".join(get_display_name(pack.path) for pack in packs)
    with directory.lock_for_writing(), publish_update_status(directory, source) as status:
        parent = ModelState.load(directory)
        plans = [(pack, *_split_pack(parent, pack)) for pack in packs]
        report = _merge_changes(directory, parent, packs, [each for _, changes, _ in plans for each in changes], source)
        for pack, _, relearned_ids in plans:
            parent = ModelState.load(directory) if relearned_ids else parent
            is_known = relearned_ids <= {info.id for info in parent.classes}
            if not relearned_ids or (is_known and pack.checksum in parent.manifest.relearned_packs):
                continue
            checksums = tuple(sorted({*parent.manifest.relearned_packs, pack.checksum}))
            parent = replace(parent, manifest=parent.manifest.model_copy(update={"relearned_packs": checksums}))
            provenance = Provenance(action="merge", source=get_display_name(pack.path))
            dataset, options = _build_dataset(parent, pack, relearned_ids), UpdateOptions(background=background)
            report = apply_update(directory, parent, dataset, None, options, provenance, status)
        return report


def _split_pack(parent: ModelState, pack: Pack) -> tuple[list[Change], set[str]]:
    """Return the changes that `parent` can apply, and the ids of the classes that it must learn from crops."""
    is_same_base = pack.embedding_id == parent.manifest.embedding_id
    is_same_network = pack.weights_sha256 == parent.manifest.weights_sha256
    shared_ids = {info.id for info in parent.classes if info.taught and is_same_network}
    relearned_ids = {info.id for info in pack.classes if info.taught} - shared_ids
    changes = pack.changes
    if not is_same_base:
        if not pack.classes:
            raise RtiodError(f"{pack.path} holds no class, and is for another base model; teach it here instead")
        changes, portable_ids = _port_changes(parent, pack)
        relearned_ids |= {info.id for info in pack.classes} - portable_ids
    cropped_ids = {pack.classes[crop.labels[0]].id for crop in pack.crops}
    for info in pack.classes:
        if info.id in relearned_ids - cropped_ids:
            cause = f"has {info.name} in a branch" if is_same_base else f"taught {info.name} to another base model"
            raise RtiodError(f"{pack.path} {cause}, and has no images of it; write the pack again with --pictures")
    for change in changes:
        validate_change(parent, change, str(pack.path))
    return changes, relearned_ids


def _port_changes(parent: ModelState, pack: Pack) -> tuple[list[Change], set[str]]:
    """Restate for `parent` the classes that do not depend on the pack's base model, and return their ids too."""
    state = compute_learned_state(BaseState(pack.embedding_id, [], None, {}), pack.changes)
    gallery_ids = {info.id for info in state.classes if state.embeddings and info.name in state.embeddings.names}
    meanings = get_meaning_owners(parent.version)
    classes = [
        info
        for info in pack.classes
        if not info.taught and info.id not in gallery_ids
        if info.meaning in meanings or info.id in state.object_payloads
    ]
    payloads = [(info.id, payload) for info in classes for payload in state.object_payloads.get(info.id, ())]
    header, _ = build_update(parent.log.base, [], classes, None, payloads)
    header = header.model_copy(update={"source": "a pack for another base model"})
    changes = [create_change(header, None, [payload for _, payload in payloads])] if classes else []
    return changes, {info.id for info in classes}


def _merge_changes(
    directory: ModelDirectory, parent: ModelState, packs: Sequence[Pack], changes: Sequence[Change], source: str
) -> Report:
    """Store no version if `changes` holds nothing new."""
    log = parent.log.with_changes(changes)
    if len(log.changes) == len(parent.log.changes):
        if changes:
            console.print("The model has every change of these packs already.")
        return Report.create_untested(parent.version, source)
    log.state.validate_size(source)
    update = parent.with_log(log)
    report = evaluate_changes(directory, parent, update, compare_network_classes(parent, update))
    conflicts = [f"Conflict: {each.message}." for each in log.state.conflicts if each not in parent.log.state.conflicts]
    report = report.model_copy(update={"warnings": [*report.warnings, *conflicts]})
    crops = [crop for pack in packs for crop in _relabel_crops(pack, update.classes)]

    def write_replay(version_path: Path) -> None:
        memory = ReplayMemory.read(parent.version, update.classes)
        per_class = read_retention(directory).replay_per_class
        replay = select_exemplar_crops(memory.replay + crops, update.manifest.preprocessing, per_class)
        replace(memory, replay=replay).write(version_path, update.classes)

    provenance = Provenance(action="merge", source=source)
    report = commit_update(directory, update, report, provenance, write_replay if crops else None)
    if report.reason:
        raise UpdateRejectedError(report)
    return report


def _relabel_crops(pack: Pack, classes: Sequence[ClassInfo]) -> list[LabelledImage]:
    """Return the pack's crops of `classes`, with labels that index `classes`."""
    labels = {info.id: label for label, info in enumerate(classes)}
    return [
        replace(crop, labels=np.where(crop.crowd, 0, labels[class_id]))
        for crop in pack.crops
        if (class_id := pack.classes[crop.labels[0]].id) in labels
    ]


def _build_dataset(parent: ModelState, pack: Pack, class_ids: Collection[str]) -> Dataset:
    """Compose training frames from the pack's crops of `class_ids`."""
    own_classes, meanings = {info.id: info for info in parent.classes}, get_meaning_owners(parent.version)
    classes = [
        ClassInfo(
            name=own_classes.get(info.id, info).name,
            parents=info.parents,
            meaning=info.meaning if info.meaning in meanings else None,
        ).with_id(info.id)
        for info in pack.classes
        if info.id in class_ids
    ]
    frames = compose_exemplar_frames(parent, _relabel_crops(pack, classes), np.random.default_rng(0))
    return Dataset(pack.path, classes, frames)
