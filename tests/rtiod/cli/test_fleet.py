"""`sync`, `fleet` and `serve --fleet`, with real model directories and a real Mosquitto."""

import json
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from change_factories import commit_examples, teach_label_against_check_set
from fleet_support import FLEET_KEY, FleetBroker, MemoryReplica
from rtiod import learn
from rtiod_runtime.fleet.service import FleetService
from rtiod_runtime.model_store.change import ChangeHeader, compute_change_id, create_change
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings, Origin
from rtiod_runtime.utils.images import write_image
from support import run_cli, run_failing, run_rtiod, start_serve, wait_until
from teaching import read_replay_names, render_signs, write_sign


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setenv("RTIOD_FLEET_KEY", FLEET_KEY)
    with FleetBroker().run() as broker:
        yield broker.url


@pytest.fixture
def vans(exported_starter, tmp_path):
    return [shutil.copytree(exported_starter, tmp_path / name) for name in "abc"]


def sync_model(model, url, *options):
    return json.loads(
        run_rtiod("sync", "--fleet", url, "--model", model, "--vehicle-id", model.name, "--json", *options)
    )


def read_manifest(model):
    return ModelDirectory(model).read_version().manifest


def read_vehicles(url):
    return {
        each["vehicle_id"]: each
        for each in json.loads(run_rtiod("fleet", "status", "--fleet", url, "--json"))["vehicles"]
    }


def list_change_ids(model):
    return [each["id"] for each in json.loads(run_rtiod("fleet", "changes", "--model", model, "--json"))["changes"]]


def test_sync_concurrent_edits_converge(vans, url):
    first, second, third = vans
    run_rtiod("classes", "add", "regulatory--no-u-turn", "--model", first)
    run_rtiod("classes", "rename", "regulatory--no-u-turn", "u-turn", "--model", first)
    run_rtiod("classes", "remove", "snow", "--model", second)
    commit_examples(second, "flood", np.eye(128)[:2])
    for model in (first, second, first, third):
        result = sync_model(model, url)
    assert (result["published"], result["applied"], result["version"]) == (0, 4, 2)
    assert len({read_manifest(model).model_id for model in vans}) == 1
    assert {"u-turn", "flood", "snow"} & set(read_manifest(third).class_names) == {"u-turn", "flood"}
    assert [vehicle["up_to_date"] for vehicle in read_vehicles(url).values()] == [True] * 3
    assert sync_model(third, url)["version"] == 2


def test_sync_harmful_change_is_held_back_until_retracted_everywhere(vans, url):
    author, receiver, operator = vans
    commit_examples(author, "flood", np.eye(128)[:2])
    harmful_id = teach_label_against_check_set(author, receiver, "give way")
    commit_examples(author, "campsite", np.eye(128)[2:4])
    sync_model(author, url)
    (held_back,) = sync_model(receiver, url)["held_back"]
    assert (held_back["change_id"], "stop" in held_back["reason"]) == (harmful_id, True)
    assert read_manifest(receiver).class_names[-2:] == ("flood", "campsite")
    assert not read_vehicles(url)["b"]["up_to_date"]
    assert f"b holds back {harmful_id[:12]}" in run_rtiod("fleet", "status", "--fleet", url)

    expected_id = read_manifest(receiver).model_id
    run_rtiod("fleet", "retract", harmful_id[:8], "--fleet", url, "--model", operator, "--vehicle-id", "c")
    assert [sync_model(model, url)["held_back"] for model in (author, receiver)] == [[], []]
    assert {read_manifest(model).model_id for model in vans} == {expected_id}
    assert all(vehicle["up_to_date"] for vehicle in read_vehicles(url).values())


def test_sync_accept_serves_a_held_back_change(vans, url):
    author, receiver, _ = vans
    harmful_id = teach_label_against_check_set(author, receiver, "give way")
    sync_model(author, url)
    assert sync_model(receiver, url)["version"] == 1
    assert sync_model(receiver, url, "--accept", harmful_id[:6])["held_back"] == []
    assert read_manifest(receiver).model_id == read_manifest(author).model_id


def test_sync_after_rollback_does_not_reapply(vans, url):
    model = vans[0]
    commit_examples(model, "flood", np.eye(128)[:2])
    sync_model(model, url)
    run_rtiod("rollback", "--model", model)
    result = sync_model(model, url)
    assert (result["version"], "rolled back" in result["held_back"][0]["reason"]) == (1, True)


def test_sync_signed_but_unusable_changes_are_refused_with_reasons(vans, url):
    header = ChangeHeader(embedding_id=read_manifest(vans[0]).embedding_id)
    narrow = create_change(header, Embeddings.from_vectors(np.eye(3), BACKGROUND, Origin.taught))
    foreign = create_change(ChangeHeader(embedding_id="another"))
    author = MemoryReplica([narrow, foreign])
    author.changes[compute_change_id(b"text")] = b"text"
    FleetService(author, url, "author").exchange_once()
    result = sync_model(vans[0], url)
    reasons = {each["change_id"]: each["reason"] for each in result["refused"]}
    assert (result["version"], "do not fit" in reasons[narrow.id]) == (1, True)
    assert "another base model" in reasons[foreign.id]
    assert "malformed" in reasons[compute_change_id(b"text")]


def test_retract_without_broker_undoes_one_change_and_can_be_undone(vans, monkeypatch):
    model = vans[0]
    flood_id = commit_examples(model, "flood", np.eye(128)[:2])
    commit_examples(model, "campsite", np.eye(128)[2:4])
    before = read_manifest(model)
    assert "not the id of a known change" in run_failing("fleet", "retract", "0" * 32, "--model", model)
    for _ in range(2):
        run_rtiod("fleet", "retract", flood_id, "--model", model)
    assert read_manifest(model).class_names == (*before.class_names[:-2], "campsite")
    *_, retraction_id = change_ids = list_change_ids(model)
    monkeypatch.setenv("RTIOD_VEHICLE_ID", "host")
    run_rtiod("fleet", "retract", retraction_id, "--model", model, "--vehicle-id", "depot")
    assert json.loads(run_rtiod("fleet", "changes", "--model", model, "--json"))["changes"][-1]["vehicle"] == "depot"
    assert (len(change_ids), read_manifest(model).model_id) == (3, before.model_id)


def test_retract_removes_the_changes_crops_from_the_replay_memory(model, tmp_path):
    learn(write_sign(tmp_path / "right/labels.json", "flood", images=2), model)
    learn(write_sign(tmp_path / "wrong/labels.json", "campsite", "stop", images=1), model)
    assert read_replay_names(model) == {"flood", "stop"}
    run_rtiod("fleet", "retract", list_change_ids(model)[-1], "--model", model)
    assert read_replay_names(model) == {"flood"}
    learn(write_sign(tmp_path / "corrected/labels.json", "campsite", images=1), model)  # the same crop
    run_rtiod("classes", "rename", "flood", "high water", "--model", model)
    assert read_replay_names(model) == {"high water", "campsite"}


def test_status_json_is_ascii_for_any_vehicle_id(url):
    FleetService(MemoryReplica(), url, "Müller").exchange_once()
    assert run_rtiod("fleet", "status", "--fleet", url, "--json").isascii()  # an ASCII stdout would corrupt it
    assert list(read_vehicles(url)) == ["Müller"]


def test_sync_interrupted_at_each_rename_converges_on_the_next_run(vans, url, monkeypatch):
    author, receiver, _ = vans
    commit_examples(author, "flood", np.eye(128)[:2])
    run_rtiod("classes", "remove", "snow", "--model", author)
    sync_model(author, url)
    replace_path = Path.replace
    for allowed_count in count():
        model, rename_counter = shutil.copytree(receiver, receiver.with_name(f"b{allowed_count}")), count()

        def replace_or_interrupt(path, target, limit=allowed_count, counter=rename_counter):
            if next(counter) == limit:
                raise SystemExit(137)
            return replace_path(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_interrupt)
            status = run_cli("sync", "--fleet", url, "--model", model)[0]
        sync_model(model, url)
        assert read_manifest(model).model_id == read_manifest(author).model_id
        if not status:
            break
    assert allowed_count >= 4


def test_serve_class_learned_elsewhere_is_detected_without_a_gap(model, url, tmp_path):
    teacher = shutil.copytree(model, tmp_path / "teacher")
    write_image(image_path := tmp_path / "road.png", render_signs(["flood"]).read())
    learn(write_sign(tmp_path / "flood/labels.json", "flood"), teacher)
    with start_serve(tmp_path, image_path, "--loop", "--model", model, "--fleet", url, "--vehicle-id", "van") as server:
        wait_until(server.read_records)
        sync_model(teacher, url)
        wait_until(lambda: "flood" in [each["class"] for each in server.read_records()[-1]["detections"]])
        run_rtiod("classes", "rename", "flood", "high water", "--model", model)
        wait_until(lambda: sync_model(teacher, url)["applied"])
        assert list(read_vehicles(url)["van"]["sources"].values()) == ["up"]
    frame_indices = [record["frame"] for record in server.read_records()]
    assert frame_indices == list(range(len(frame_indices)))
    assert read_manifest(teacher).class_names[-1] == "high water"
