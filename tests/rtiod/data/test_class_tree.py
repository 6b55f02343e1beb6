import json
from pathlib import Path

import pytest

from rtiod import RtiodError
from rtiod.data.class_tree import apply_tree_file
from rtiod.data.dataset import Dataset
from rtiod_runtime.model_store.manifest import ClassInfo

DATASET = Dataset(Path(), [ClassInfo(name=name, parents=("round",)) for name in ("30", "50", "stop")], [])


def test_apply_tree_file_replaces_parents_of_listed_classes(tmp_path):
    (path := tmp_path / "tree.json").write_text(json.dumps({"red": ["STOP", {"ring": [30]}]}))
    assert [info.parents for info in apply_tree_file(DATASET, path).classes] == [("red", "ring"), ("round",), ("red",)]


@pytest.mark.parametrize(("tree", "cause"), [({"red": ["stpo"]}, "stpo"), ({"a": ["30"], "b": ["30"]}, "two groups")])
def test_apply_tree_file_with_invalid_tree_raises(tree, cause, tmp_path):
    (path := tmp_path / "tree.json").write_text(json.dumps(tree))
    with pytest.raises(RtiodError, match=cause):
        apply_tree_file(DATASET, path)
