import base64
from types import SimpleNamespace

import numpy as np
import pytest

from broker import PASSWORD, Broker
from rtiod_runtime.events.collector import EventCollector
from rtiod_runtime.events.files import read_events
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.outputs.blur import ImageBlur
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.utils.images import decode_image_bytes
from rtiod_runtime.utils.video_writer import VideoWriter
from support import run_cli, wait_until

PIXELS = np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)
BOX, OTHER_BOX = [50, 50, 90, 90], [200, 100, 240, 140]
CLASSES = ("car", "truck")


def collect_events(frames, interval=0.04, segment_length=100, **options):
    """Each of `frames` lists the (class, box) detections of track 1."""
    events = []
    collector = EventCollector([events.append], **options)
    for index, rows in enumerate(frames):
        xyxy = np.array([box for _, box in rows], float).reshape(-1, 4)
        class_ids = np.array([CLASSES.index(name) for name, _ in rows], int)
        detections = Detections(xyxy, np.full(len(rows), 0.9), class_ids, CLASSES, 1, np.ones(len(rows), int))
        frame = Frame(
            0, "a.mp4", index, PIXELS, elapsed=index * interval, interval=interval, segment=index // segment_length
        )
        collector.write(FrameResult(frame, detections, detections))
    collector.close()
    return events


def decode_crop(content):
    return decode_image_bytes(content, "crop", 10**6)


@pytest.mark.parametrize(
    ("frames", "interval", "is_confirmed"),
    [
        ([[("car", BOX)]] * 3, 0.04, True),
        ([[("car", BOX)]] * 2, 0.04, False),
        ([[("car", BOX)]] * 2, 0.5, True),
        ([[("car", BOX)]], 1, False),
        ([[("car", BOX)]], 2, True),
        ([[("car", [260, 50, 300, 90])]], 2, False),
        ([[("car", BOX), ("truck", BOX)]] * 2, 0.04, False),
        ([[("car", BOX)], []] * 5, 0.4, False),
    ],
)
def test_collector_confirmation_depends_on_frames_and_interval(frames, interval, is_confirmed):
    statuses = [event.record["status"] for event in collect_events(frames, interval)]
    assert statuses == (["confirmed", "ended"] if is_confirmed else [])


def test_collector_large_view_decides_class_and_crop():
    frames = [[("car", BOX)]] * 3 + [[("truck", [20, 20, 120, 120])]]
    confirmed, ended = collect_events(frames, vehicle_id="van 7")
    assert (confirmed.record["class"], confirmed.record["id"]) == ("car", ended.record["id"])
    expected = {"class": "truck", "frame": 3, "sightings": 4, "crop_box": [4, 4, 137, 137], "vehicle_id": "van 7"}
    assert ended.record.items() >= expected.items()
    assert decode_crop(ended.crop).shape == (133, 133, 3)
    assert not collect_events(frames[::-1], class_filter="car".__eq__)


def test_collector_blur_applies_to_crops():
    blur = ImageBlur(lambda _: SimpleNamespace(xyxy=np.array([[0.0, 0, 150, 150]])))
    sharp, blurred = (collect_events([[("car", BOX)]] * 3, **options)[1] for options in ({}, {"blur": blur}))
    assert decode_crop(blurred.crop).std() < 10 < decode_crop(sharp.crop).std()


def test_collector_unnamed_object_is_reported_unless_named_later():
    def find_unnamed(result):
        boxes = [OTHER_BOX] if len(result.detections) else [OTHER_BOX, BOX]
        return np.array(boxes, float), np.full(len(boxes), 0.4)

    events = collect_events([[]] * 5 + [[("car", BOX)]] * 3 + [[]] * 5, find_unnamed=find_unnamed)
    ended = [(event.record["class"], event.record["box"]) for event in events if event.record["status"] == "ended"]
    assert ended == [("car", BOX), (None, OTHER_BOX)]


def test_collector_unnamed_objects_of_separate_recordings_are_not_joined():
    events = collect_events([[]] * 8, segment_length=4, find_unnamed=lambda _: (np.array([BOX], float), np.ones(1)))
    assert [event.record["sightings"] for event in events] == [4, 4]


def test_serve_writes_and_publishes_equal_events(model, frames, tmp_path, monkeypatch):
    with VideoWriter(video := tmp_path / "still.mp4", 10) as writer:
        for _ in range(8):
            writer.write(frames[0].read())
    broker = Broker(tmp_path)
    monkeypatch.setenv("BROKER", broker.url)
    options = ("--events", tmp_path / "e.csv", "--mqtt", "env:BROKER", "--vehicle-id", "van", "--unnamed-events")
    with broker.run():
        status, _, stderr = run_cli("serve", video, "--model", model, "--classes", "stop", "--blur", "stop", *options)
        assert status == 0, stderr
        wait_until(lambda: broker.get_messages("health")[-1:] == [{"status": "offline", "vehicle_id": "van"}])
    confirmed, ended = (message for message in broker.get_messages("events") if message["class"])
    (stored,) = (event for event in read_events(tmp_path / "e.csv", 100) if event.record["class"])
    assert (confirmed["status"], confirmed["last_frame"], ended["last_frame"]) == ("confirmed", 2, 7)
    assert (stored.record["id"], stored.record["vehicle_id"]) == (ended["id"], "van")
    assert stored.crop == base64.b64decode(ended["crop_base64"])
    assert np.abs(np.diff(decode_crop(stored.crop).astype(int), axis=1)).max() < 100  # the text is unreadable
    assert broker.get_messages("health")[0]["sources"][0]["name"] == str(video)
    assert PASSWORD not in stderr
