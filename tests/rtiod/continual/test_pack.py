import json
import random
import shutil

import numpy as np
import pytest

from change_factories import commit_examples, compute_box_embeddings, teach_label_against_check_set
from rtiod import Detector, RtiodError, learn
from rtiod.continual.pack import compute_pack_checksum, read_pack
from rtiod_runtime.model_store.change import decode_parts, encode_parts
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings, Origin
from support import STORED_MODELS, read_directory_contents, run_cli, run_failing, run_rtiod
from teaching import detect_names, read_replay_names, render_signs, write_sign

SIGNS = ["campsite", "flood"]


@pytest.fixture(scope="module")
def packs(exported_starter, tmp_path_factory):
    """The packs of two vehicles that have each learned one sign, then the second's again with its crops."""
    root = tmp_path_factory.mktemp("fleet")
    for sign in SIGNS:
        model = shutil.copytree(exported_starter, root / sign / "model")
        learn(write_sign(root / sign / "labels.json", sign), model, "instant")
        write_pack(model, root / f"{sign}.rtiod")
    write_pack(model, root / "pictures.rtiod", "--pictures")
    return [root / f"{name}.rtiod" for name in (*SIGNS, "pictures")]


def write_pack(model, path, *options):
    run_rtiod("pack", "--model", model, "--out", path, *options)
    return path


def create_model(path):
    run_rtiod("init", "--model", path)
    return path


def get_model_id(model):
    return ModelDirectory(model).read_version().manifest.model_id


def write_edited_pack(source, path, header_fields, embeddings=None):
    """Copy a pack of either format with other header fields or format 1 embeddings, and a valid checksum."""
    parts = decode_parts(source.read_bytes())
    parts["header"] = json.dumps(json.loads(parts["header"]) | header_fields).encode()
    if embeddings:
        parts["embeddings"] = embeddings.to_bytes()
    path.write_bytes(encode_parts(parts | {"sha256": compute_pack_checksum(parts)}))
    return path


def test_merge_any_order_or_repetition_gives_equal_detections(packs, model, tmp_path):
    first, second, _ = packs
    assert (first.stat().st_size < 100_000, read_pack(first).crops) == (True, [])
    other = shutil.copytree(model, tmp_path / "other")
    run_rtiod("merge", first, second, first, "--model", model)
    for pack in (second, first):
        run_rtiod("merge", pack, "--model", other)
    assert detect_names(model, SIGNS) == SIGNS
    frame = render_signs(SIGNS).read()
    assert Detector(model)(frame).to_list() == Detector(other)(frame).to_list()
    assert get_model_id(model) == get_model_id(other)

    before = read_directory_contents(model)
    assert json.loads(run_rtiod("merge", second, "--model", model, "--json"))["step"] is None
    assert read_directory_contents(model) == before


def test_merge_two_names_for_one_sign_converges_and_reports_conflict(packs, model, tmp_path):
    receivers = [shutil.copytree(model, tmp_path / name) for name in "ab"]
    learn(write_sign(tmp_path / "labels/labels.json", "flood", "high water", images=3), model, "instant")
    conflicting = [packs[1], write_pack(model, tmp_path / "high-water.rtiod")]
    for receiver, (first, second) in zip(receivers, (conflicting, conflicting[::-1]), strict=True):
        run_rtiod("merge", first, "--model", receiver)
        assert "flood and high water name the same object" in run_rtiod("merge", second, "--model", receiver)
    assert get_model_id(receivers[0]) == get_model_id(receivers[1])
    assert detect_names(receivers[1], ["flood"]) == ["flood"]


def test_merge_correction_after_its_mistake_wins(model, tmp_path):
    author, receiver = model, shutil.copytree(model, tmp_path / "receiver")
    frame = render_signs(["speed limit 50"])
    vectors = compute_box_embeddings(author, [frame])
    for name in ("speed limit 80", "speed limit 50"):
        commit_examples(author, name, vectors)
        run_rtiod("merge", write_pack(author, tmp_path / f"{name}.rtiod"), "--model", receiver)
        assert Detector(receiver)(frame.read()).names == [name]


def test_merge_carries_renames_and_never_revives_a_removed_class(packs, tmp_path):
    author, receiver = create_model(tmp_path / "author"), create_model(tmp_path / "receiver")
    run_rtiod("merge", packs[1], "--model", author)
    for edit in (("remove", "flood"), ("add", "regulatory--no-u-turn"), ("rename", "regulatory--no-u-turn", "u-turn")):
        run_rtiod("classes", *edit, "--model", author)
    for pack in (write_pack(author, tmp_path / "edits.rtiod"), packs[1]):
        run_rtiod("merge", pack, "--model", receiver)
    assert ModelDirectory(receiver).read_version().manifest.class_names[43:] == ("u-turn",)


def test_merge_pack_for_another_base_is_relearned_from_crops_or_refused(packs, model, tmp_path):
    bare, with_crops = (write_edited_pack(pack, tmp_path / pack.name, {"embedding_id": "other"}) for pack in packs[1:])
    assert "another base model, and has no images" in run_failing("merge", packs[0], bare, "--model", model)
    assert ModelDirectory(model).list_version_numbers() == [1]
    for _ in range(2):
        run_rtiod("merge", with_crops, "--model", model)
    assert (detect_names(model, ["flood"]), read_replay_names(model)) == (["flood"], {"flood"})
    assert ModelDirectory(model).list_version_numbers() == [1, 2]


def test_merge_pack_from_earlier_starter_needs_no_crops(model):
    """The starter of 0.3.0 has other weights in the same embedding space. It learned the fixture's flood sign."""
    pack = read_pack(STORED_MODELS / "starter-0.3.0.rtiod")
    assert pack.weights_sha256 != ModelDirectory(model).read_version().manifest.weights_sha256
    run_rtiod("merge", pack.path, "--model", model)
    assert detect_names(model, ["flood", "stop"]) == ["flood", "stop"]


def test_merge_coco_class_from_another_base_needs_no_crops(tiny, tmp_path):
    run_rtiod("classes", "add", "car", "--model", author := create_model(tmp_path / "author"))
    run_rtiod("merge", write_pack(author, tmp_path / "car.rtiod"), "--model", tiny)
    assert ModelDirectory(tiny).read_version().manifest.classes[-1].meaning == "car"


def test_merge_pack_with_crops_stores_them_for_replay(packs, tmp_path):
    run_rtiod("merge", packs[2], "--model", model := create_model(tmp_path / "model"))
    assert read_replay_names(model) == {"flood"}


@pytest.mark.parametrize("name", [BACKGROUND, "give way"])
def test_merge_pack_with_harmful_labels_is_rejected(name, model, tmp_path):
    author, receiver = model, shutil.copytree(model, tmp_path / "receiver")
    teach_label_against_check_set(author, receiver, name)
    status, _, errors = run_cli("merge", write_pack(author, tmp_path / "a.rtiod"), "--model", receiver)
    assert (status, "stop" in errors, ModelDirectory(receiver).read_current_number()) == (3, True, 1)


def test_read_pack_corrupted_byte_raises(packs, tmp_path):
    content, rng = packs[2].read_bytes(), random.Random(0)
    for offset in rng.sample(range(len(content)), 60):
        corrupted = bytearray(content)
        corrupted[offset] ^= 1 << rng.randrange(8)
        (tmp_path / "a.rtiod").write_bytes(corrupted)
        with pytest.raises(RtiodError, match=r"a\.rtiod"):
            read_pack(tmp_path / "a.rtiod")


@pytest.mark.parametrize(
    ("header_fields", "embeddings", "message"),
    [
        ({"pack_format": 3}, None, "upgrade rtiod"),
        ({"classes": [{"name": "a"}, {"name": "A"}]}, None, "repeated"),
        ({"classes": []}, None, "belongs to no class"),
        ({"pictures": [{"label": 0, "xyxy": [0, 0, 1, 1]}] * 9}, None, "a part is missing"),
        ({}, Embeddings.from_vectors(np.eye(3), BACKGROUND, Origin.catalogue), "change the catalogue"),
        ({}, Embeddings.from_vectors(0.9 * np.eye(3), BACKGROUND, Origin.taught), "unit length"),
    ],
)
def test_read_pack_invalid_content_raises(header_fields, embeddings, message, tmp_path):
    with pytest.raises(RtiodError, match=message):
        read_pack(write_edited_pack(STORED_MODELS / "format-3.rtiod", tmp_path / "a.rtiod", header_fields, embeddings))


def test_merge_stored_format_1_pack_adds_its_classes(tmp_path):
    """Release 0.3.0 wrote it, from a copy of the stored directory. Never regenerate it."""
    model = shutil.copytree(STORED_MODELS / "format-3", tmp_path / "model")
    run_rtiod("merge", STORED_MODELS / "format-3.rtiod", "--model", model)
    assert {"barrier", "Leitkegel"} <= set(Detector(model)(STORED_MODELS / "frame.png").names)


def test_merge_stored_format_2_pack_reproduces_its_model(tmp_path):
    """The release that introduced the format wrote it. Never regenerate it."""
    model = shutil.copytree(STORED_MODELS / "format-4", tmp_path / "model")
    run_rtiod("rollback", "--to", 1, "--model", model)
    run_rtiod("merge", STORED_MODELS / "format-4.rtiod", "--model", model)
    assert get_model_id(model) == get_model_id(STORED_MODELS / "format-4")


def test_pack_commands_other_files_are_neither_merged_nor_replaced(packs, model, photo, tmp_path):
    (tmp_path / "cut.rtiod").write_bytes(packs[0].read_bytes()[:-9])
    for path in (photo, tmp_path / "cut.rtiod"):
        assert "not a pack" in run_failing("merge", path, "--model", model)
    assert "taught nothing" in run_failing("pack", "--model", model, "--out", tmp_path / "a.rtiod")
    assert photo.name in run_failing("pack", "--model", packs[0].with_suffix("") / "model", "--out", photo)
