"""Selects the classes to report, for `--classes` and `Detector(classes=...)`."""

import difflib
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache

import numpy as np

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.catalogue import list_unused_meanings
from rtiod_runtime.model_store.coco_classes import COCO_CLASSES
from rtiod_runtime.model_store.manifest import ClassInfo, normalize_class_name
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.outputs.result import FrameResult


class ClassFilter:
    """Matches class names against `patterns`: names or shell patterns, which commas may separate.

    Without patterns, every class matches. Each pattern must match one of `class_names`, which catches misspellings.
    """

    def __init__(self, patterns: Sequence[str], class_names: Sequence[str]) -> None:
        names = {normalize_class_name(name): name for name in class_names}
        self._patterns = _split_patterns(patterns, class_names)
        for pattern in self._patterns:
            if not any(_matches_pattern(key, pattern) for key in names):
                similar = " or ".join(repr(names[key]) for key in difflib.get_close_matches(pattern, names))
                remedy = f"did you mean {similar}?" if similar else "`rtiod classes` lists them"
                raise RtiodError(f"{pattern!r} matches none of the model's classes; {remedy}")
        self.matches = cache(self._matches)

    def filter_result(self, result: FrameResult) -> FrameResult:
        if not self._patterns:
            return result
        mask = np.array([self.matches(name) for name in result.detections.names], bool)
        return replace(result, detections=result.detections[mask])

    def _matches(self, name: str) -> bool:
        return not self._patterns or any(_matches_pattern(normalize_class_name(name), each) for each in self._patterns)


def add_requested_meanings(version: Version, patterns: Sequence[str]) -> Version:
    """Return `version` with a class for each catalogue meaning that `patterns` names exactly. Nothing is stored."""
    manifest = version.manifest
    existing = {normalize_class_name(name) for name in manifest.class_names}
    missing = [name for name in dict.fromkeys(_split_patterns(patterns, manifest.class_names)) if name not in existing]
    meanings = {*COCO_CLASSES, *(list_unused_meanings(version) if missing else ())}
    meanings -= {info.meaning for info in manifest.classes}
    added = [ClassInfo(name=name, meaning=name) for name in missing if name in meanings]
    return replace(version, manifest=manifest.model_copy(update={"classes": manifest.classes + added}))


def _split_patterns(patterns: Sequence[str], class_names: Sequence[str]) -> list[str]:
    """Normalize `patterns`, and split at commas those that are not themselves among `class_names`."""
    names = set(map(normalize_class_name, class_names))
    keys = map(normalize_class_name, patterns)
    return [normalize_class_name(part) for key in keys for part in ([key] if key in names else key.split(","))]


def _matches_pattern(key: str, pattern: str) -> bool:
    return key == pattern or fnmatchcase(key, pattern)
