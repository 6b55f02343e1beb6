"""The inbox: files that wait to be learned. They are never moved or deleted; a ledger records each outcome."""

import hashlib
import os
import time
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from rtiod_runtime.errors import RtiodError, escape_unprintable
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.updates.effects import EffectChecker, UpdateEffect
from rtiod_runtime.updates.inbox_items import IGNORE_REASONS, LABEL_SUFFIXES, ItemKind, classify_item
from rtiod_runtime.updates.jobs import JobResult
from rtiod_runtime.utils.files import compute_digest, get_display_name, write_atomically
from rtiod_runtime.utils.images import find_files

_MAX_CRASH_COUNT = 3
_OVERVIEW_CPU_FRACTION = 0.05
_MAX_OVERVIEW_AGE_SECONDS = 10.0
_DIGEST_LENGTH = 16


# "kept aside": the acceptance test rejected the update.
AttemptOutcome = Literal["learned", "kept aside", "refused", "cancelled", "unfinished"]
_OUTCOMES_BY_JOB_STATE = {"done": "learned", "rejected": "kept aside", "refused": "refused", "cancelled": "cancelled"}


class Attempt(BaseModel):
    """One entry of inbox.json."""

    outcome: AttemptOutcome
    message: str
    warnings: list[str] = []
    labels: str  # a digest of the files that `classify_item` returns
    surroundings: str  # a digest of the whole inbox's listing, since an item's images may be anywhere in it
    crashes: int = 0
    effect: UpdateEffect | None = None


class InboxItem(BaseModel):
    name: str
    outcome: AttemptOutcome | Literal["waiting", "learning", "ignored", "undone"]
    message: str = ""
    warnings: list[str] = Field(default=[], description="Regressions that the update caused")


_LEDGER_ADAPTER = TypeAdapter(dict[str, Attempt])


class Inbox:
    """Each top-level entry of the inbox directory is one item. `is_watched` is whether a queue learns them."""

    def __init__(self, directory: ModelDirectory, is_watched: bool = True) -> None:
        self.path, self.is_watched = directory.inbox_path, is_watched
        self._ledger_path, self._effects = directory.path / "inbox.json", EffectChecker(directory)
        self._active_item: Path | None = None
        self._overview: tuple[list[InboxItem], str | None] = [], None
        self._overview_expiry_time = 0.0
        if is_watched:
            self.path.mkdir(exist_ok=True)

    def read_ledger(self) -> dict[str, Attempt]:
        try:
            return _LEDGER_ADAPTER.validate_json(self._ledger_path.read_bytes())
        except FileNotFoundError:
            return {}
        except ValidationError:
            raise RtiodError(f"{self._ledger_path} is damaged; delete it to learn the whole inbox again") from None

    def compute_listing_digest(self) -> str:
        """Hash the path, size and modification time of every file."""
        entries = []
        for path in sorted(find_files(self.path)):
            with suppress(FileNotFoundError):
                entries.append((str(path), (status := path.stat()).st_size, status.st_mtime_ns))
        return compute_digest(repr(entries).encode())

    def list_items(self) -> dict[Path, InboxItem]:
        """Return every entry, except images that belong to a top-level label file."""
        ledger, listing_digest = self.read_ledger(), self.compute_listing_digest()
        entries = sorted(self.path.glob("[!.]*"))
        label_files = [path for path in entries if path.is_file() and path.suffix.lower() in LABEL_SUFFIXES]
        items, read_label_file = {}, cache(Path.read_bytes)
        for path in entries:
            name = get_display_name(path)
            try:
                kind, files = classify_item(path)
                is_images = kind in (ItemKind.named_images, ItemKind.unnamed_images)
                is_referenced = is_images and any(
                    _references_item(each, read_label_file(each), path, files[0]) for each in label_files
                )
                if not is_referenced:
                    items[path] = self._describe_item(path, kind, files, ledger.get(name), listing_digest)
            except OSError as error:
                message = f"it cannot be read ({error.strerror}); check its permissions"
                items[path] = InboxItem(name=name, outcome="ignored", message=message)
        return items

    def get_overview(self) -> tuple[list[InboxItem], str | None]:
        """Return the items, or why they cannot be listed. The result is cached in proportion to its cost."""
        if time.monotonic() >= self._overview_expiry_time:
            start_cpu_time = time.thread_time()
            try:
                self._overview = list(self.list_items().values()), None
            except (RtiodError, OSError) as error:
                self._overview = [], escape_unprintable(str(error))
            lifetime = min((time.thread_time() - start_cpu_time) / _OVERVIEW_CPU_FRACTION, _MAX_OVERVIEW_AGE_SECONDS)
            self._overview_expiry_time = time.monotonic() + lifetime
        return self._overview

    def list_waiting_items(self) -> list[Path]:
        return [path for path, item in self.list_items().items() if item.outcome == "waiting"]

    def begin_attempt(self, item: Path) -> Attempt:
        """Record the attempt as a crash until `finish_attempt` is called, so that a power cut counts as one."""
        previous = self.read_ledger().get(get_display_name(item))
        content_digest, listing_digest = _hash_files(classify_item(item)[1]), self.compute_listing_digest()
        is_retry = previous and (previous.labels, previous.surroundings) == (content_digest, listing_digest)
        attempt = Attempt(
            outcome="unfinished",
            message="the server or the machine stopped while it was being learned",
            labels=content_digest,
            surroundings=listing_digest,
            crashes=1 + (previous.crashes if previous and is_retry else 0),
        )
        self._record_attempt(item, attempt)
        self._active_item = item
        return attempt

    def finish_attempt(self, item: Path, attempt: Attempt, result: JobResult) -> None:
        fields = {
            "outcome": _OUTCOMES_BY_JOB_STATE.get(result.state, "unfinished"),
            "message": result.message,
            "warnings": result.report.warnings if result.report else [],
            "crashes": attempt.crashes - (result.state != "failed"),
            "effect": result.effect,
        }
        try:
            self._record_attempt(item, attempt.model_copy(update=fields))
        finally:
            self._active_item = None

    def _describe_item(
        self, path: Path, kind: ItemKind, files: list[Path], attempt: Attempt | None, listing_digest: str
    ) -> InboxItem:
        create_item = partial(InboxItem, name=get_display_name(path))
        if path == self._active_item:
            return create_item(outcome="learning")
        if kind in IGNORE_REASONS:
            return create_item(outcome="ignored", message=IGNORE_REASONS[kind])
        if attempt and not _needs_retry(attempt, _hash_files(files), listing_digest):
            if attempt.effect and (cause := self._explain_undoing(attempt.effect)):
                return create_item(outcome="undone", message=f"{cause}; rename the item to learn it again")
            return create_item(outcome=attempt.outcome, message=attempt.message, warnings=attempt.warnings)
        if not self.is_watched:
            return create_item(outcome="waiting", message="the inbox is not watched; start serve with --update-every")
        message = f"last time, {attempt.message}" if attempt and attempt.message else ""
        return create_item(outcome="waiting", message=message)

    def _explain_undoing(self, effect: UpdateEffect) -> str | None:
        if self._effects.is_undone(effect):
            return "its update was undone or rolled back"
        missing_classes = self._effects.list_missing_classes(effect)
        return f"the model no longer has {', '.join(missing_classes[:3])}" if missing_classes else None

    def _record_attempt(self, item: Path, attempt: Attempt) -> None:
        names = set(map(get_display_name, self.path.iterdir()))
        ledger = {name: entry for name, entry in self.read_ledger().items() if name in names}
        ledger[get_display_name(item)] = attempt
        write_atomically(self._ledger_path, _LEDGER_ADAPTER.dump_json(ledger, indent=1))
        self._overview_expiry_time = 0.0


def _needs_retry(attempt: Attempt, content_digest: str, listing_digest: str) -> bool:
    if attempt.labels != content_digest:
        return True
    if attempt.outcome not in ("refused", "unfinished"):
        return False
    has_retries_left = attempt.outcome == "unfinished" and attempt.crashes < _MAX_CRASH_COUNT
    return attempt.surroundings != listing_digest or has_retries_left


def _references_item(label_file: Path, content: bytes, item: Path, first_image: Path) -> bool:
    if item.is_dir() and label_file.stem == item.name:
        return True
    return any(os.fsencode(name) in content for name in (first_image.name, f"{item.name}/", f": {item.name}"))


def _hash_files(files: list[Path]) -> str:
    """Hash contents only, so that a copy of the model directory does not learn its inbox again."""
    digests = (_hash_file(path, (status := path.stat()).st_size, status.st_mtime_ns) for path in files)
    return compute_digest("".join(digests).encode())


@lru_cache(maxsize=20_000)
def _hash_file(path: Path, _size: int, _mtime_ns: int) -> str:
    """`_size` and `_mtime_ns` are part of the cache key."""
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()[:_DIGEST_LENGTH]
