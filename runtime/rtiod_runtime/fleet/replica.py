"""Applies other vehicles' changes to a model directory, through this vehicle's own acceptance test."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from rtiod_runtime.acceptance.commit import commit_update
from rtiod_runtime.acceptance.comparison import Comparison
from rtiod_runtime.acceptance.evaluate import evaluate_changes
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.errors import RtiodError, escape_unprintable
from rtiod_runtime.fleet.validation import validate_change
from rtiod_runtime.model_store.change import SHORT_ID_LENGTH, Change, decode_change
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import Provenance
from rtiod_runtime.model_store.report import Report
from rtiod_runtime.utils.files import write_atomically
from rtiod_runtime.utils.progress import print_message

_HELD_BACK_FILENAME = "held-back.json"
_REASONS = TypeAdapter(dict[str, str])

CompareStates = Callable[[ModelState, ModelState], Sequence[Comparison]]  # (parent, update)


class DirectoryReplica:
    """The `Replica` of a model directory."""

    def __init__(self, directory: ModelDirectory, compare: CompareStates, forced_ids: Collection[str] = ()) -> None:
        """`compare` adds evidence to the acceptance test. `forced_ids` bypass that test, and any rollback."""
        self.held_back: dict[str, str] = {}
        self.refused: dict[str, str] = {}
        self.applied_count = 0
        self._directory, self._compare, self._forced_ids = directory, compare, forced_ids
        self._held_changes: dict[str, Change] = {}
        self._load_state()

    def refresh(self) -> None:
        if self._directory.read_current_number() != self._state.version.number:
            embedding_id = self.embedding_id
            self._load_state()
            if self.embedding_id != embedding_id:  # every decision was made for the previous base model
                self.held_back, self.refused, self._held_changes = {}, {}, {}

    def apply_changes(self, contents: Mapping[str, bytes]) -> None:
        """Store at most one new version, with all of `contents` that pass."""
        with self._directory.lock_for_writing(is_brief=True):
            self.refresh()
            changes = self._decode_changes({key: contents[key] for key in contents.keys() - self.changes.keys()})
            selection = _Selection(self._directory, self._state, self._compare, self._forced_ids)
            selection.add_passing(changes)
            # A correction or a retraction can make an earlier held-back change harmless.
            candidates = self._held_changes | {change.id: change for change in changes}
            headers = [change.header for change in selection.added]
            resolved_ids = {key for header in headers for key in header.supersedes + header.retractions}
            selection.add_passing([candidates[key] for key in sorted(resolved_ids & candidates.keys())])
            if selection.added:
                self._commit(selection)
            for change_id in selection.reasons.keys() - self.changes.keys():
                self._held_changes[change_id] = candidates[change_id]
                self.held_back[change_id] = selection.reasons[change_id]
                print_message(f"Change {change_id[:SHORT_ID_LENGTH]} is held back: {self.held_back[change_id]}")
            if self.held_back != read_held_back(self._directory):
                write_atomically(self._directory.path / _HELD_BACK_FILENAME, _REASONS.dump_json(self.held_back))

    def _load_state(self) -> None:
        self._state = state = ModelState.load(self._directory)
        self.embedding_id, self.model_id = state.manifest.embedding_id, state.manifest.model_id
        self.log = state.log
        self.changes = {change.id: change.content for change in state.log.changes.values()}
        for change_id in self.changes.keys() & self.held_back.keys():
            del self.held_back[change_id], self._held_changes[change_id]

    def _decode_changes(self, contents: Mapping[str, bytes]) -> list[Change]:
        """Return the valid changes, oldest first, and record why the others are refused."""
        changes = []
        for change_id, content in contents.items():
            try:
                validate_change(self._state, change := decode_change(content, "it"), "it")
            except RtiodError as error:
                self.refused[change_id] = str(error)
                print_message(f"Change {change_id[:SHORT_ID_LENGTH]} is refused: {error}")
            else:
                changes.append(change)
        return sorted(changes, key=lambda change: change.sort_key)

    def _commit(self, selection: "_Selection") -> None:
        vehicles = list(dict.fromkeys(change.header.vehicle or "an earlier release" for change in selection.added))
        source = f"{len(selection.added)} changes" if len(selection.added) > 1 else "1 change"
        source += f" from {', '.join(vehicles[:3])}{', ...' * (len(vehicles) > 3)}"
        provenance = Provenance(action="sync", source=escape_unprintable(source))
        commit_update(self._directory, selection.update, selection.report, provenance)
        self.applied_count += len(selection.added)
        self._load_state()


class _Selection:
    """Grows an update of `parent` by the changes that keep it acceptable."""

    def __init__(
        self, directory: ModelDirectory, parent: ModelState, compare: CompareStates, forced_ids: Collection[str]
    ) -> None:
        self.update = parent
        self.report: Report | None = None
        self.added: list[Change] = []
        self.reasons: dict[str, str] = {}
        self._directory, self._baseline, self._compare, self._forced_ids = directory, parent, compare, forced_ids
        self._rolled_back_ids = directory.read_rolled_back_ids().difference(forced_ids)

    def add_passing(self, changes: Sequence[Change]) -> None:
        """Test `changes` together, and bisect on failure, so one bad change costs a logarithmic number of tests."""
        if not (changes := [change for change in changes if change.id not in self.update.log.changes]):
            return
        try:
            self._add_all(changes)
        except RtiodError as error:
            if len(changes) == 1:
                self.reasons[changes[0].id] = str(error)
            else:
                self.add_passing(changes[: len(changes) // 2])
                self.add_passing(changes[len(changes) // 2 :])

    def _add_all(self, changes: Sequence[Change]) -> None:
        """Raise RtiodError with the reason if the update with `changes` is not acceptable."""
        log = self.update.log.with_changes(changes)
        log.state.validate_size("it")
        activated_ids = log.state.active_ids - self.update.log.state.active_ids
        if self._rolled_back_ids & activated_ids & {change.id for change in changes}:
            raise RtiodError("it was rolled back on this vehicle")
        update = self.update.with_log(log)
        # Renames, removals and retractions are explicit orders, so only new evidence is tested.
        if any(log.changes[key].has_evidence for key in activated_ids.difference(self._forced_ids)):
            report = evaluate_changes(self._directory, self._baseline, update, self._compare(self._baseline, update))
            if report.reason:
                raise RtiodError(report.reason)
            self.report = report
        else:
            self._baseline, self.report = update, None
        self.update = update
        self.added += changes


def read_held_back(directory: ModelDirectory) -> dict[str, str]:
    """Return the reason, by change id, for each change that the last exchange held back."""
    with suppress(FileNotFoundError, ValidationError):
        return _REASONS.validate_json((directory.path / _HELD_BACK_FILENAME).read_bytes())
    return {}
