"""The catalogue: the sign meanings and COCO classes that a model can detect without examples."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.coco_classes import COCO_CLASSES
from rtiod_runtime.model_store.embeddings import read_embeddings
from rtiod_runtime.model_store.manifest import normalize_class_name
from rtiod_runtime.model_store.version import Version

_SUGGESTION_COUNT = 3


def get_meaning_owners(version: Version) -> dict[str, str | None]:
    """Map each meaning in the catalogue to the name of the class that represents it, or to None."""
    embeddings, classes = read_embeddings(version), version.manifest.classes
    owners = {normalize_class_name(info.name): info.name for info in classes}
    owners |= {key: info.name for info in classes for key in (info.id, info.meaning) if key}
    return {meaning: owners.get(meaning) for meaning in (*(embeddings.meanings if embeddings else ()), *COCO_CLASSES)}


def list_unused_meanings(version: Version) -> list[str]:
    return [meaning for meaning, owner in get_meaning_owners(version).items() if not owner]


def match_meanings(meanings: Sequence[str], pattern: str) -> list[str]:
    """Return the `meanings` that `pattern` selects, or raise RtiodError.

    `*` selects only the signs, if there are any, because a COCO class adds the general network to every frame.
    """
    if pattern == "*" and (signs := [meaning for meaning in meanings if meaning not in COCO_CLASSES]):
        return signs
    # MTSD's names end in a variant, and a meaning covers all of its variants.
    return match_class_names(meanings, "--".join(pattern.split("--")[:2]), "the catalogue")


def search_class_names(names: Iterable[str], text: str) -> list[str]:
    """Return the `names` that match `text` as a pattern or contain all its words, shortest first; else similar ones."""
    keys, query = {name: normalize_class_name(name) for name in names}, normalize_class_name(text)
    words = query.replace("-", " ").split()
    if matches := [name for name, key in keys.items() if fnmatchcase(key, query) or all(word in key for word in words)]:
        return sorted(matches, key=len)
    spellings = {spelling: name for name, key in keys.items() for spelling in (key.partition("--")[2], key)}
    return list(dict.fromkeys(spellings[each] for each in get_close_matches(query.replace(" ", "-"), spellings, 5)))


def match_class_names(names: Sequence[str], pattern: str, location: str) -> list[str]:
    """Return the name equal to `pattern`, else all that match it. Raise RtiodError, naming `location`, if none does."""
    key = normalize_class_name(pattern)
    matches = (
        [name for name in names if name == pattern]
        or [name for name in names if normalize_class_name(name) == key]
        or [name for name in names if fnmatchcase(normalize_class_name(name), key)]
    )
    if matches:
        return matches
    similar = " or ".join(search_class_names(names, pattern)[:_SUGGESTION_COUNT])
    remedy = f"did you mean {similar}?" if similar else "`rtiod classes` and `rtiod classes search` list names"
    raise RtiodError(f"{location} has no class {pattern[:80]!r}; {remedy}")
