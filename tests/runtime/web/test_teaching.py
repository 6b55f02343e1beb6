"""The teaching routes, clips, box tracking and the tray."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtiod.data.formats import read_labels
from rtiod.data.synthetic.drive import Drive
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.web.routes.example_routes import select_proposal
from rtiod_runtime.web.routes.update_routes import CHANGES_PER_MINUTE
from rtiod_runtime.web.teaching.box_tracking import track_box
from rtiod_runtime.web.teaching.clips import Clip, ClipCache, ClipFrame, create_stream_clip
from rtiod_runtime.web.teaching.examples import BoxExample, ObjectCrop, write_box_examples
from rtiod_runtime.web.teaching.tray import MAX_GROUP_SIZE, MAX_GROUPS, Tray
from web_support import get_class_names, start_web_server, wait_for_job


def test_teaching_routes_invalid_request_reports_cause_and_queues_nothing(tiny, photo):
    with start_web_server(tiny, photo) as client:
        clip = client.post("clips/upload", content=photo.read_bytes()).json()["id"]
        box = {"clip": clip, "box": [1, 1, 50, 50]}
        for path, body, expected_status, expected_cause in [
            ("teach", {"class": "a"}, 422, "nothing to teach"),
            ("teach", {"class": " ", "boxes": [box]}, 422, "cannot name a class"),
            ("teach", {"class": "a\0", "boxes": [box]}, 422, "printable characters"),
            ("teach", {"class": "a", "boxes": [box], "wrnog": True}, 422, "wrnog"),
            ("teach", {"class": "a", "boxes": [box] * 65}, 422, "at most 64"),
            ("teach", {"class": "a", "boxes": [box | {"box": [0, 0, float("nan"), 9]}]}, 422, "finite"),
            ("teach", {"class": "a", "boxes": [box | {"box": [5000, 0, 6000, 90]}]}, 400, "960×540"),
            ("teach", {"class": "a", "boxes": [box | {"index": -1}]}, 404, "no frame -1"),
            ("teach", {"class": "a", "boxes": [box | {"clip": "unknown"}]}, 404, "expired"),
            ("teach", {"class": "a", "objects": [10**6]}, 404, "left the tray"),
            ("teach", {"class": "a", "events": ["unknown"]}, 404, "no event"),
            ("teach", {"class": "../a", "boxes": [{"clip": clip}]}, 400, "plainer name"),
            ("teach", {"class": "a", "wrong": True, "boxes": [{"clip": clip}]}, 400, "give each a box"),
            ("teach", {"class": "a" * 300_000}, 413, "256 kB"),
            ("clips", {"source": 1}, 404, "source 1"),
            ("clips", {"position": 1}, 400, "not a video"),
            ("clips/upload", "text", 400, "image format"),
            (f"clips/{clip}/0/track", {}, 422, "either box or point"),
            ("jobs/7/undo", {}, 404, "no job 7"),
        ]:
            response = client.post(path, content=json.dumps(body), headers={"Content-Type": "application/json"})
            assert (response.status_code, expected_cause in response.text) == (expected_status, True), response.text
        assert client.get("updates").json()["jobs"] == []


def test_update_routes_over_rate_limit_return_429(tiny, monkeypatch):
    monkeypatch.setattr("rtiod_runtime.web.routes.write_access.monotonic", lambda: 0)
    with start_web_server(tiny) as client:
        responses = [client.put("guide", json={"steps": []}) for _ in range(CHANGES_PER_MINUTE + 1)]
        assert [response.status_code for response in responses] == [204] * CHANGES_PER_MINUTE + [429]
        assert responses[-1].headers["Retry-After"] == "60"
        monkeypatch.setattr("rtiod_runtime.web.routes.write_access.monotonic", lambda: 60)
        assert client.put("guide", json={"steps": []}).status_code == 204


def test_undo_with_later_change_queued_keeps_later_change(model):
    with start_web_server(model) as client:
        original_names = get_class_names(client)
        first = wait_for_job(client, client.post("classes/remove", json={"names": ["stop"]}))
        client.post("classes/add", json={"names": ["warning--roundabout"]})
        assert wait_for_job(client, client.post(f"jobs/{first['id']}/undo"))["state"] == "done"
        assert get_class_names(client) == original_names | {"warning--roundabout"}
        assert [job["undone"] for job in client.get("updates").json()["jobs"]] == [True, False, False]
        assert client.post(f"jobs/{first['id']}/undo").status_code == 400


def test_remove_repeated_name_with_wildcard_removes_one_class(model):
    with start_web_server(model) as client:
        original_names = get_class_names(client)
        client.post("classes/rename", json={"old": "stop", "new": "speed*"})
        responses = [client.post("classes/remove", json={"names": ["speed*"]}) for _ in range(2)]
        assert [wait_for_job(client, response)["state"] for response in responses] == ["done", "refused"]
        assert get_class_names(client) == original_names - {"stop"}


def test_clip_at_video_position_starts_at_nearest_frame(tiny, video):
    with start_web_server(tiny, video) as client:
        for requested, expected in ((0, 0), (0.21, 0.2), (99, 0.44)):
            clip = client.post("clips", json={"position": requested}).json()
            assert clip["positions"] == pytest.approx(np.arange(12) / 25, abs=1e-3)
            assert client.get(f"clips/{clip['id']}/{clip['start']}").json()["position"] == pytest.approx(expected)


def test_paused_frame_reaches_learner_without_loss(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
    (frame,) = create_stream_clip([Frame(0, "camera", 0, pixels)], None).frames
    write_box_examples(tmp_path / "page.json", "sign", [BoxExample(frame, np.array((5, 5, 30, 30)))])
    np.testing.assert_array_equal(frame.read_pixels(), pixels)
    np.testing.assert_array_equal(read_labels(tmp_path / "page.json").images[0].read(), pixels)


def test_clip_cache_when_full_evicts_least_recent_clip_but_no_upload():
    cache, pixels = ClipCache(max_bytes=1000), np.zeros((10, 13, 3), np.uint8)
    upload = cache.add_clip(Clip([ClipFrame(bytes(400), 1, 1)]))
    first, second = (cache.add_clip(Clip([ClipFrame.from_pixels(pixels)])) for _ in range(2))
    cache.get_clip(first)
    cache.add_clip(Clip([ClipFrame.from_pixels(pixels)]))
    assert cache.get_clip(first) and cache.get_clip(upload)
    with pytest.raises(RtiodError, match="expired"):
        cache.get_clip(second)


def test_select_proposal_returns_best_box_containing_point():
    xyxy, objectness = np.array([[0, 0, 50, 50], [10, 10, 30, 30], [60, 60, 90, 90]]), np.array([0.3, 0.6, 0.9])
    assert select_proposal(xyxy, objectness, (20, 20)).tolist() == [10, 10, 30, 30]
    with pytest.raises(RtiodError, match="drag a box"):
        select_proposal(xyxy, objectness, (55, 55))


@pytest.mark.parametrize("seed", range(2))
def test_track_box_follows_object_only_while_visible(seed):
    names = ["flood", "speed limit 50", "speed limit 30"]
    drive = Drive(names, names, seed)
    frames = [drive.render_frame(-6 + 0.6 * step) for step in range(22)]
    expected = [frame.xyxy[frame.labels == 0] for frame in frames]
    assert not len(expected[-1])
    boxes = track_box([frame.read() for frame in frames], 8, expected[8][0])
    assert 6 <= len(boxes) <= 8
    assert all(compute_pairwise_iou(box[None], expected[index]).max(initial=0) > 0.75 for index, box in boxes.items())


def test_track_box_uniform_patch_returns_nothing():
    assert track_box([np.full((90, 90, 3), 99, np.uint8)] * 3, 1, np.array((20, 20, 50, 50))) == {}


@given(st.integers(0, 280), st.integers(0, 180), st.integers(12, 300))
def test_object_crop_as_example_keeps_location_and_scale(tmp_path_factory, left, top, side):
    pixels, path = np.zeros((200, 300, 3), np.uint8), tmp_path_factory.mktemp("crop") / "page.json"
    pixels[top : top + side, left : left + side] = 255
    xyxy = np.array((left, top, min(left + side, 300), min(top + side, 200)), np.float32)
    write_box_examples(path, "sign", [ObjectCrop.from_frame(pixels, xyxy).to_example()])
    (image,) = read_labels(path).images
    assert image.xyxy.tolist() == [xyxy.tolist()]
    assert image.read()[top : top + side, left : left + side].mean() > 235


def add_sightings(tray, cluster_indices):
    rng = np.random.default_rng(0)
    for cluster_index in cluster_indices:
        embedding = np.eye(128)[cluster_index] + rng.normal(0, 0.03, 128)
        tray.add_object(
            np.zeros((99, 99, 3), np.uint8), np.array((9, 9, 40, 40.0)), embedding / np.linalg.norm(embedding)
        )


def test_tray_with_many_clusters_groups_by_similarity_within_limits():
    add_sightings(tray := Tray(), [0] * 30 + [1] * 5 + list(range(2, 128)))
    groups = tray.list_groups()
    assert len(groups) == MAX_GROUPS
    assert [(group.sighting_count, len(group.objects)) for group in groups[:2]] == [(30, MAX_GROUP_SIZE), (5, 5)]
    assert all(len(set(group.embeddings.argmax(1))) == 1 for group in groups)


def test_tray_after_dismissal_and_teaching_drops_those_groups():
    add_sightings(tray := Tray(), (0, 0, 0, 1, 1, 2))
    dismissed, taught, remaining = tray.list_groups()
    tray.dismiss_group(dismissed.id)
    tray.remove_objects(tray.get_objects([member.id for member in taught.objects]))
    add_sightings(tray, [0])
    assert [group.id for group in tray.list_groups()] == [remaining.id]
