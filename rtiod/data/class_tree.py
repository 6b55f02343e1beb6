"""The class tree. Each class carries its path from the root, so the tree has no separate record."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pydantic import JsonValue, TypeAdapter

from rtiod.data.dataset import Dataset
from rtiod.data.parsing import parse_json, wrap_parse_errors
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.manifest import clean_class_name, normalize_class_name


def parse_parents(name: str, supercategory: str | None = None) -> tuple[str, ...]:
    """Return the ancestors from a `supercategory` such as prohibitory/speed limit, or else from a name a--b--c."""
    path = [part.strip() for part in (supercategory or "").split("/")]
    return tuple(part for part in path if part not in ("", "none")) or tuple(name.split("--")[:-1])


def apply_tree_file(dataset: Dataset, path: Path) -> Dataset:
    """Set class parents from a JSON file of nested groups: {"vehicle": {"two wheels": ["bicycle", "motorbike"]}}."""
    try:
        content = parse_json(path.read_text(encoding="utf-8-sig"), str(path))
    except UnicodeDecodeError:
        raise RtiodError(f"{path} is not UTF-8 text; save it as UTF-8 JSON") from None
    with wrap_parse_errors(path, "a tree of names"):
        tree: JsonValue = TypeAdapter(JsonValue).validate_python(content)
    known_names = {normalize_class_name(info.name) for info in dataset.classes}
    parents_by_name: dict[str, tuple[str, ...]] = {}
    for name, parents in _iterate_leaves(tree, ()):
        if normalize_class_name(name) not in known_names:
            raise RtiodError(f"{path} names {name!r}, which is no class of the model or the data; correct or remove it")
        if parents_by_name.setdefault(normalize_class_name(name), parents) != parents:
            raise RtiodError(f"{path} puts {name!r} in two groups; keep one")
    classes = [
        info.model_copy(update={"parents": parents_by_name.get(normalize_class_name(info.name), info.parents)})
        for info in dataset.classes
    ]
    return replace(dataset, classes=classes)


def _iterate_leaves(node: JsonValue, parents: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    if isinstance(node, dict):
        for group, members in node.items():
            yield from _iterate_leaves(members, (*parents, clean_class_name(group)))
    elif isinstance(node, list):
        for member in node:
            yield from _iterate_leaves(member, parents)
    else:
        yield clean_class_name(str(node)), parents
