import json

import pytest

from rtiod_runtime.events.event import ObjectEvent
from rtiod_runtime.events.files import EventFile, read_events
from rtiod_runtime.utils.output_paths import OutputGuard

all_formats = pytest.mark.parametrize("name", ["events.jsonl", "events.csv", "events.geojson"])


def create_event(index, crop=b"jpeg", **overrides):
    record = {"status": "ended", "id": f"{index:016}", "class": "stop", "track_id": index + 1, "source": __file__}
    record |= {"box": [1.5, 2, 3, 4], "crop_box": [0, 0, 5, 5], "frame_size": [8, 6], "vehicle_id": "7"}
    return ObjectEvent(record | overrides, crop)


def write_events(path, events, append=True, max_bytes=None):
    file = EventFile(path, OutputGuard(), lambda: append, max_bytes)
    file.open()
    for event in events:
        file.write(event)
        if path.suffix == ".geojson":
            json.loads(path.read_text())  # valid after every write
    file.close()


def read_indices(path, limit=1000):
    return [int(event.record["id"]) for event in read_events(path, limit)]


@all_formats
def test_event_file_round_trip_preserves_records_and_crops(name, tmp_path):
    events = [create_event(0, **{"class": '=A1,"b"'}), create_event(1, b"other", **{"class": None, "track_id": None})]
    write_events(tmp_path / name, [create_event(0, status="confirmed"), *events])
    stored = read_events(tmp_path / name, 10)
    assert [(tmp_path / event.record.pop("crop")).read_bytes() for event in stored] == [b"jpeg", b"other"]
    assert stored == events


@all_formats
def test_event_file_after_power_cut_continues_behind_complete_records(name, tmp_path):
    path = tmp_path / name
    write_events(path, [create_event(1), create_event(2)])
    path.write_bytes(path.read_bytes()[:-20])
    write_events(path, [create_event(3)])
    assert read_indices(path) == [1, 3]


@all_formats
@pytest.mark.parametrize(("source", "expected"), [("camera 0", [1, 2]), (__file__, [2])], ids=["camera", "file"])
def test_event_file_file_run_keeps_only_camera_events(name, source, expected, tmp_path):
    write_events(tmp_path / name, [create_event(1, source=source)])
    write_events(tmp_path / name, [create_event(2)], append=False)
    assert read_indices(tmp_path / name) == expected


@all_formats
def test_event_file_size_limit_bounds_records_and_crops(name, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    (crops := tmp_path / "events-crops").mkdir()
    (crops / "notes.jpg").touch()
    for start in (0, 100):
        events = [create_event(index, bytes(1000)) for index in range(start, start + 100)]
        write_events(tmp_path / name, events, max_bytes=10_000)
    assert sum(path.stat().st_size for path in tmp_path.glob("events.*")) <= 10_000
    assert len(list(crops.iterdir())) == 11
    assert (crops / "notes.jpg").exists()
    assert read_indices(tmp_path / name, 15) == list(range(185, 200))
    assert [bool(event.crop) for event in read_events(tmp_path / name, 11)] == [False] + [True] * 10


def test_geojson_coordinates_are_longitude_first(tmp_path):
    write_events(tmp_path / "a.geojson", [create_event(1, latitude=50.0, longitude=8.0), create_event(2)])
    geometries = [feature["geometry"] for feature in json.loads((tmp_path / "a.geojson").read_text())["features"]]
    assert geometries == [{"type": "Point", "coordinates": [8, 50]}, None]


def test_read_events_crop_outside_directory_is_not_read(tmp_path):
    (tmp_path / "1-0123456789.jpg").write_text("private")
    (path := tmp_path / "drive/events.jsonl").parent.mkdir()
    path.write_text(json.dumps(create_event(1).record | {"crop": "../1-0123456789.jpg"}) + "\n")
    assert read_events(path, 1)[0].crop == b""
