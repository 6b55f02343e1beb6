import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from change_factories import create_empty_log, create_vectors, get_class_id, get_class_names, record_examples
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.change import (
    ChangeHeader,
    ClassDefinition,
    create_change,
    decode_change,
    decode_parts,
    encode_parts,
)
from rtiod_runtime.model_store.change_log import ChangeLog
from rtiod_runtime.model_store.change_storage import read_change_log
from rtiod_runtime.model_store.directory import STARTER_PATH, ModelDirectory
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings, Origin, read_embeddings
from rtiod_runtime.model_store.learned_state import MAX_CLASS_EMBEDDINGS
from rtiod_runtime.model_store.manifest import ClassInfo, normalize_class_name
from support import STORED_MODELS

EMPTY = create_empty_log()


def merge_logs(*logs):
    return EMPTY.with_changes(change for log in logs for change in log.changes.values())


def count_examples(log):
    embeddings = log.state.embeddings
    return Counter(embeddings.names[embeddings.origins == Origin.taught])


def get_served_state(log):
    return log.state.classes, log.state.embeddings.to_bytes(), log.state.object_payloads


def get_conflict_kinds(log):
    return [conflict.kind for conflict in log.state.conflicts]


def get_last_id(log):
    return log.list_changes()[-1].id


def apply_operation(log, operation, name, number):
    names = get_class_names(log)
    if operation == "teach":
        return record_examples(log, name, sign=number % 3, image=number // 3 + 1, threshold=0.3 + number / 20)
    if operation == "rename" and names and name and name not in names:
        return log.record_rename(log.state.classes[number % len(names)].id, name)
    if operation == "remove" and name in names:
        return log.record_removal([get_class_id(log, name)])
    if operation == "retract" and log.changes:
        return log.record_retraction([log.list_changes()[number % len(log.changes)].id])
    return log


OPERATIONS = st.tuples(
    st.integers(0, 2),
    st.sampled_from(["teach", "teach", "rename", "remove", "retract", "receive"]),
    st.sampled_from(["a", "b", "c", "stop", BACKGROUND]),
    st.integers(0, 8),
)


@given(st.lists(OPERATIONS, min_size=5, max_size=20), st.randoms(use_true_random=False))
def test_state_random_order_and_duplicates_is_equal(operations, random):
    logs = [EMPTY] * 3
    for vehicle, operation, name, number in operations:
        if operation == "receive":
            logs[vehicle] = merge_logs(logs[vehicle], logs[number % 3])
        else:
            logs[vehicle] = apply_operation(logs[vehicle], operation, name, number)
    expected = merge_logs(*logs)
    contents = [change.content for change in expected.changes.values()] * 2
    random.shuffle(contents)
    shuffled = EMPTY.with_changes(decode_change(content, "change") for content in contents)
    assert get_served_state(shuffled) == get_served_state(expected)
    assert shuffled.state.conflicts == expected.state.conflicts
    names = get_class_names(expected)
    assert len(set(map(normalize_class_name, names))) == len(names)
    assert set(count_examples(expected)) <= {*names, BACKGROUND}


@given(st.lists(OPERATIONS, max_size=10), OPERATIONS)
def test_retraction_of_last_change_restores_previous_state(operations, last_operation):
    before = EMPTY
    for _, *operation in operations:
        before = apply_operation(before, *operation)
    after = apply_operation(before, *last_operation[1:])
    assert get_served_state(after.record_retraction(after.changes.keys() - before.changes.keys())) == get_served_state(
        before
    )


def test_retraction_of_first_change_keeps_later_changes():
    first = record_examples(EMPTY, "a", sign=1)
    log = record_examples(record_examples(first, "b", sign=2), "a", sign=1, image=2)
    undone = log.record_retraction(first.changes)
    assert count_examples(undone) == {"a": 2, "b": 2}
    assert count_examples(undone.record_retraction([get_last_id(undone)])) == {"a": 4, "b": 2}


def test_state_two_names_for_one_sign_unifies_and_reports():
    first, second = record_examples(EMPTY, "no stopping", 1, image=1), record_examples(EMPTY, "clearway", 1, image=2)
    log = merge_logs(first, second, record_examples(EMPTY, "flood", sign=2))
    assert sorted(count_examples(log).values()) == [2, 4]
    assert get_conflict_kinds(log) == ["same-object"]
    (name,) = set(get_class_names(log)) & {"no stopping", "clearway"}
    assert count_examples(log.record_removal([get_class_id(log, name)])) == {"flood": 2}


def test_state_similar_classes_from_one_author_stay_separate():
    log = record_examples(record_examples(EMPTY, "a", 1, image=1), "b", 1, image=2)
    assert (count_examples(log), log.state.conflicts) == ({"a": 2, "b": 2}, [])


def test_correction_replaces_only_the_relabelled_examples():
    log = record_examples(record_examples(EMPTY, "stop", 1, image=1), "stop", 1, image=2)
    corrected = record_examples(log, "snow", 1, image=1)
    assert (count_examples(corrected), corrected.state.conflicts) == ({"stop": 2, "snow": 2}, [])
    assert corrected.summarize()[-1].kind == "correction"
    concurrent = merge_logs(log, record_examples(EMPTY, "snow", 1, image=1))
    assert (count_examples(concurrent).total(), get_conflict_kinds(concurrent)) == (4, ["label"])


def test_removal_wins_over_concurrent_examples_until_taught_again():
    shared = record_examples(EMPTY, "a", 1)
    removed = shared.record_removal(["a"])
    assert (get_class_names(merge_logs(removed, shared)), removed.state.conflicts) == (["stop", "snow"], [])
    log = merge_logs(removed, record_examples(shared, "a", 1, image=2))
    assert (get_class_names(log), get_conflict_kinds(log)) == (["stop", "snow"], ["removed"])
    retaught = record_examples(log, "a", 1, image=3)
    assert count_examples(retaught.record_rename("a", "b")) == {"b": 2}


def test_rename_keeps_id_and_frees_the_name():
    shared = record_examples(EMPTY, "cone", 1)
    renamed = shared.record_rename("cone", "pylon")
    assert count_examples(merge_logs(renamed, record_examples(shared, "cone", 1, image=2))) == {"pylon": 4}
    reused = record_examples(renamed, "cone", 2)
    assert [(info.id, info.name) for info in reused.state.classes[2:]] == [("cone", "pylon"), ("cone#2", "cone")]


def test_rename_concurrent_reports_conflict_until_renamed_again():
    log = merge_logs(*(EMPTY.record_rename("regulatory--stop", name) for name in ("halt", "arret")))
    assert get_conflict_kinds(log) == ["rename"]
    assert log.record_rename("regulatory--stop", "stop").state.conflicts == []
    duplicate = merge_logs(EMPTY.record_rename("regulatory--stop", "a"), record_examples(EMPTY, "a", 1))
    assert (get_class_names(duplicate), get_conflict_kinds(duplicate)) == (["a", "snow", "a (2)"], ["duplicate-name"])


def test_state_over_class_limit_keeps_small_changes():
    log = record_examples(EMPTY, "stop", 1)
    for image in (2, 3):
        embeddings = Embeddings.from_vectors(create_vectors(1, image, 200), "stop", Origin.taught, image)
        log = log.record_update(log.state.classes, embeddings)
    assert count_examples(log) == {"stop": MAX_CLASS_EMBEDDINGS}
    assert (log.state.embeddings.groups == 101).sum() == 2


def test_trained_class_exists_only_where_the_network_has_its_output():
    log = EMPTY.record_update([*EMPTY.state.classes, ClassInfo(name="a", taught=True, output=0, boxes=9)])
    assert (log.state.classes[-1].output, get_class_names(merge_logs(log))) == (0, ["stop", "snow"])


def test_object_payloads_follow_class_id():
    log = EMPTY.record_update([*EMPTY.state.classes, ClassInfo(name="Cone")], object_payloads={2: b"first"})
    log = log.record_rename("cone", "pylon")
    log = log.record_update(log.state.classes, object_payloads={2: b"second"})
    assert log.state.object_payloads == {"cone": (b"first", b"second")}
    assert log.record_removal(["cone"]).state.object_payloads == {}


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3", "format-4"])
def test_read_change_log_stored_directory_reproduces_every_version(name, tmp_path):
    directory = ModelDirectory(shutil.copytree(STORED_MODELS / name, tmp_path / name))
    for version in map(directory.read_version, directory.list_version_numbers()):
        log, embeddings = read_change_log(version), read_embeddings(version)
        assert log.state.classes == version.manifest.classes
        assert log.changes.keys() == read_change_log(version).changes.keys()
        if embeddings:
            assert np.array_equal(log.state.embeddings.vectors, embeddings.deduplicate().vectors)


def test_migration_renamed_and_removed_starter_classes_become_a_change(tmp_path):
    directory = ModelDirectory(tmp_path / "model")
    with directory.lock_for_writing():
        starter = directory.add_copy(STARTER_PATH)
    classes = [starter.manifest.classes[1].model_copy(update={"name": "thirty"}), *starter.manifest.classes[2:]]
    provenance = starter.manifest.provenance.model_copy(update={"action": "classes"})
    edited = directory.add_copy(
        starter.path, starter.manifest.model_copy(update={"classes": classes, "provenance": provenance})
    )
    assert ChangeLog(read_change_log(starter).base, read_change_log(edited).changes).state.classes == classes


@pytest.mark.parametrize(
    ("fields", "embeddings", "message"),
    [
        ({"change_format": 2}, None, "upgrade rtiod"),
        ({"definitions": [{"id": "a", "name": "a"}] * 2}, None, "repeated"),
        ({"definitions": [{"id": "a", "name": " "}]}, None, "empty name"),
        ({"object_class_ids": ["a"]}, None, "a part is missing"),
        ({"retractions": ["../current"]}, None, "retractions"),
        ({}, Embeddings.from_vectors(create_vectors(1, 1), "b", Origin.taught), "belongs to no class"),
        ({}, Embeddings.from_vectors(create_vectors(1, 1), "a", Origin.catalogue), "change the catalogue"),
        ({}, Embeddings.from_vectors(9 * create_vectors(1, 1), "a", Origin.taught), "damaged"),
    ],
)
def test_decode_change_invalid_content_raises(fields, embeddings, message):
    header = ChangeHeader(embedding_id="base", definitions=(ClassDefinition(id="a", name="a"),))
    parts = decode_parts(create_change(header).content)
    parts["header"] = json.dumps(json.loads(parts["header"]) | fields).encode()
    with pytest.raises(RtiodError, match=message):
        decode_change(encode_parts(parts | ({"embeddings": embeddings.to_bytes()} if embeddings else {})), "change")
