"""Event review, through HTTP and in Chromium."""

import json
import os
import shutil
from datetime import datetime, timezone

import numpy as np
import pytest
from playwright.sync_api import expect

from rtiod_runtime.events.event import ObjectEvent
from rtiod_runtime.serve import serve
from rtiod_runtime.utils.images import encode_image
from rtiod_runtime.web.event_history import EventHistory
from web_support import start_web_server

START_TIME = 1_700_000_000
CROP = encode_image(np.zeros((20, 20, 3), np.uint8))


def create_record(index, **fields):
    """Return an event at minute `index` of a drive north, whose class cycles through stop, car and unnamed."""
    return {
        "status": "ended",
        "id": f"event{index}",
        "class": ("stop", "car", None)[index % 3],
        "score": 0.9,
        "source": "camera",
        "time": START_TIME + 60 * index,
        "latitude": 50 + index / 1000,
        "longitude": 8.0,
        "box": [10, 10, 20, 20],
        "crop": "events-crops/crop.jpg",
    } | fields


@pytest.fixture
def recorded_events(tmp_path):
    (tmp_path / "events-crops").mkdir()
    (tmp_path / "events-crops/crop.jpg").write_bytes(CROP)
    (path := tmp_path / "events.jsonl").write_text("".join(f"{json.dumps(create_record(i))}\n" for i in range(30)))
    return path


def test_event_history_prefers_capture_time_and_skips_invalid_records():
    records = [
        create_record(0, capture_time="2020-01-01T00:00:00Z"),
        create_record(1, status="confirmed"),
        create_record(2, box=None),
    ]
    (event,) = EventHistory(ObjectEvent(record, CROP) for record in records).list_events()
    assert event.record.time == datetime(2020, 1, 1, tzinfo=timezone.utc).timestamp()


def test_event_history_event_of_oversized_frame_is_listed_but_not_teachable():
    history = EventHistory()
    history.write(ObjectEvent(create_record(0, crop_box=[0, 0, 30, 30], frame_size=[20_000, 2000]), CROP))
    assert history.get_event("event0").to_object_crop() is None


def test_events_of_repeated_run_over_non_utf8_file_are_listed_once(model, scene, tmp_path):
    video, events = shutil.copy(scene.video, tmp_path / os.fsdecode(b"stra\xdfe.mp4")), tmp_path / "events.jsonl"
    serve([str(video)], model, events=events, out=tmp_path / "frames.jsonl")
    with start_web_server(model, events=events) as client:
        assert client.get("events").json()["total"] == 1
    with start_web_server(model, video, events=events) as client:
        assert client.get("events").json()["total"] == 0  # its object is still in view
        assert client.get("metrics").status_code == 200


def test_events_of_earlier_drive_filter_by_class_and_time(tiny, recorded_events):
    expected_content = recorded_events.read_bytes()
    with start_web_server(tiny, events=recorded_events) as client:
        query = {"class": "car", "since": START_TIME + 240, "until": START_TIME + 600, "limit": 2}
        listing = client.get("events", params=query).json()
        assert ([event["id"] for event in listing["events"]], listing["total"]) == (["event10", "event7"], 3)
        assert [position["index"] for position in listing["positions"]] == [0, 1, 2]
        assert client.get("events?class=").json()["total"] == 10
        # These records lack the crop's region, as those of release 0.3.0 do.
        assert "no usable crop" in client.post("teach", json={"class": "car", "events": ["event1"]}).json()["detail"]
    assert recorded_events.read_bytes() == expected_content


def test_events_panel_filters_and_selects_from_plot(open_page, tiny, recorded_events):
    with start_web_server(tiny, events=recorded_events) as client, open_page(client, timezone_id="UTC") as page:
        expect(page.locator(".plot circle")).to_have_count(30)
        page.locator(".plot circle").last.click()
        expect(page.locator("#event-event0")).to_be_focused()
        page.get_by_label("Event class").select_option(label="unnamed (10)")
        expect(page.locator("#events .card")).to_have_count(10)
        page.get_by_label("From", exact=True).fill("2023-11-14T22:40")
        expect(page.locator("#events .card")).to_have_count(1)


def test_event_review_teaches_and_survives_restart(open_page, model, scene, tmp_path):
    events = tmp_path / "events.jsonl"
    serve([str(scene.video)], model, events=events, unnamed_events=True, out=tmp_path / "frames.jsonl")
    with start_web_server(model, events=events) as client, open_page(client) as page:
        stop_card, unnamed_card = (page.locator("#events .card", has_text=name) for name in ("stop", "unnamed"))
        stop_card.get_by_role("button", name="Confirm").click()
        unnamed_card.get_by_role("button", name="Name…").click()
        page.keyboard.type("flood")
        page.keyboard.press("Enter")
        expect(unnamed_card).to_contain_text("renamed to flood", timeout=240_000)
        expect(stop_card).to_contain_text("confirmed")
    with start_web_server(model, events=events) as client:
        detections = client.post("detect", content=scene.frame.read_bytes()).json()["detections"]
        assert {record["class"] for record in detections} == {"flood", "stop"}
        assert {event["review"]["verdict"] for event in client.get("events").json()["events"]} == {
            "confirmed",
            "renamed",
        }
