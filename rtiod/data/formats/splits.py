"""Selects the training or the held-out split of a dataset."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path, PureWindowsPath

from rtiod.data.formats.context import ReadContext

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    "trainval": "trainval",
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
HELD_OUT = ("val", "test")
_PREFERENCE = {"train": ("train", "trainval", *HELD_OUT), "val": (*HELD_OUT, "trainval", "train")}


@lru_cache(maxsize=4096)
def parse_split_name(*names: str) -> str | None:
    """Return the split in the last of `names` that has one, as in `train2017` or `instances_val.json`."""
    for name in reversed(names):
        if splits := {SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_WORDS}:
            return "trainval" if len(splits) > 1 else splits.pop()
    return None


def choose_split(available: Collection[str], source: Path, context: ReadContext) -> str:
    chosen = next(split for split in _PREFERENCE[context.split] if split in available)
    if len(available) > 1:
        context.notes.append(f"Only the `{chosen}` split of {source} is read.")
    elif (chosen in HELD_OUT) != (context.split in HELD_OUT):
        context.notes.append(f"{source} has only a `{chosen}` split, so that is read.")
    return chosen


def filter_by_split_directories(files: Sequence[Path], directory: Path, context: ReadContext) -> list[Path]:
    """Select per-image label files by directory name. Beside a held-out directory, all others are training data."""
    splits = [parse_split_name(*file.parts[len(directory.parts) : -1]) for file in files]
    if not files or (None in splits and set(splits).isdisjoint(HELD_OUT)):
        return list(files)
    chosen = choose_split({split or "train" for split in splits}, directory, context)
    return [file for file, split in zip(files, splits, strict=True) if (split or "train") == chosen]


def filter_by_split_lists(
    files: Sequence[Path], lists: Sequence[Path], directory: Path, context: ReadContext
) -> list[Path]:
    """Select per-image label files by lists of stems, such as `train.txt`."""
    groups = defaultdict(list)
    for path in lists:
        if (split := SPLIT_WORDS.get(path.stem.lower())) and context.read_lines(path):
            groups[split].append(path)
    if len(groups) < 2 and context.split not in groups:
        return list(files)
    listings = groups[choose_split(groups, directory, context)]
    return [file for listing in listings for file in select_listed_files(listing, files, context)]


def select_listed_files(listing: Path, files: Sequence[Path], context: ReadContext) -> list[Path]:
    """Return the `files` that `listing` names by stem or image name, preferring those nearest to `listing`."""
    nearby_files = ([file for file in files if file.is_relative_to(directory)] for directory in listing.parents)
    files = next(filter(None, nearby_files), files)
    by_stem = defaultdict(list)
    for file in files:
        by_stem[file.stem].append(file)
    by_line = {}
    for line in context.read_lines(listing):
        written = PureWindowsPath(line)
        matches = by_stem.get(written.name) or by_stem.get(written.stem, [])
        by_line[line] = [file for file in matches if file.parent.name == written.parent.name] or matches
    remedy = "add the label files, or correct the list"
    missing = [(f"{listing} lists {line}, which has no label file", remedy) for line in by_line if not by_line[line]]
    context.report_faults(missing, len(by_line) / 2, "Left out")
    listed = list(dict.fromkeys(file for matches in by_line.values() for file in matches))
    context.notes.append(f"{listing} lists {len(listed)} of the {len(files)} labelled images.")
    return listed
