"""The read-only routes and the connection limits."""

import io
import json
import re
import shutil
import socket
from contextlib import ExitStack

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from rtiod import Detector
from rtiod_runtime.web.server import MAX_CONNECTIONS
from support import ROOT, wait_until
from web_support import start_web_server


@pytest.fixture(scope="module")
def client(exported_starter, scene, tmp_path_factory):
    model = shutil.copytree(exported_starter, tmp_path_factory.mktemp("web") / "model")
    with start_web_server(model, scene.video) as client:
        yield client


def test_detect_raw_and_multipart_uploads_match_python_api(client, photo, model):
    content, expected = photo.read_bytes(), Detector(model)(photo).to_list()
    assert client.post("detect", content=content).json()["detections"] == expected != []
    assert client.post("detect", files={"image": content}).json()["detections"] == expected
    assert len(client.post("detect?threshold=0", content=content).json()["detections"]) > len(expected)


def test_detect_and_paused_view_apply_class_filter(model, photo):
    with start_web_server(model, photo, classes=["stop"]) as client:
        clip = client.post("clips", json={}).json()
        view = client.get(f"clips/{clip['id']}/{clip['start']}").json()
        for record in (view, client.post("detect?threshold=0.3", content=photo.read_bytes()).json()):
            assert {detection["class"] for detection in record["detections"]} == {"stop"}
    assert len(set(Detector(model)(photo).names)) > 1


def test_detect_invalid_upload_reports_cause(client, photo):
    Image.new("1", (9000, 9000)).save(oversized_image := io.BytesIO(), "PNG")
    for content, expected_status, expected_cause in [
        (b"", 400, "image format"),
        (photo.read_bytes()[:5000], 400, "truncated"),
        (oversized_image.getvalue(), 413, "pixels"),
        (bytes(33 << 20), 413, "32 MB"),
        (iter([bytes(1 << 20)] * 33), 413, "32 MB"),
    ]:
        response = client.post("detect", content=content)
        assert response.status_code == expected_status
        assert expected_cause in response.json()["detail"]


def test_status_routes_while_streaming_are_consistent(client):
    with client.stream("GET", "detections") as response:
        record = json.loads(next(response.iter_lines()))
    health, model = client.get("health").json(), client.get("model").json()
    assert (health["status"], health["model_version"]) == ("ok", model["version"])
    assert health["model_id"] == model["model_id"] == record["model_id"]
    assert client.get("classes").json() == model["classes"]
    families = text_string_to_metric_families(client.get("metrics").text)
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert samples["rtiod_frames_total"].value >= health["sources"][0]["frames"] > 0
    assert samples["rtiod_source_up"].value == 1
    assert samples["rtiod_vehicle_info"].labels == {"vehicle_id": health["vehicle_id"]}


def test_catalogue_of_starter_includes_coco_classes(client):
    assert {"car", "person", "traffic light", "warning--roundabout"} <= set(client.get("catalogue").json())


def test_openapi_routes_are_documented(client):
    manual = (ROOT / "docs/http.md").read_text()
    for path, operations in client.get("openapi.json").json()["paths"].items():
        for method in operations:
            assert re.search(rf"`{method.upper()} {re.sub(r'{[a-z_]+}', '[A-Z]+', path)}[`?]", manual), path


@pytest.mark.parametrize("partial_request", [b"", b"GET /health HTTP/1.1\r\nHost: local"])
def test_health_with_idle_connections_over_limit_succeeds(partial_request, client):
    address = client.listener.socket.getsockname()
    with ExitStack() as stack, client.stream("GET", "detections") as stream:
        idle_sockets = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(100)]
        for idle_socket in idle_sockets:
            idle_socket.sendall(partial_request)
        for _ in range(MAX_CONNECTIONS // 64):  # in batches that fit the accept backlog
            assert client.get("health", headers={"Connection": "close"}).status_code == 200
            for _ in range(64):
                stack.enter_context(socket.create_connection(address, 30)).sendall(partial_request)
        assert client.get("health").status_code == 200
        assert idle_sockets[0].recv(1) == b""
        frame_count = client.get("health").json()["sources"][0]["frames"]
        assert any(json.loads(line)["frame"] > frame_count for line in stream.iter_lines())


def test_serve_with_stalled_reader_keeps_streaming_and_exits(tiny, video, monkeypatch):
    monkeypatch.setattr("rtiod_runtime.web.routes.stream_routes._MAX_BACKLOG_LINES", 2)
    with socket.socket() as reader, start_web_server(tiny, video, threshold=0) as client:
        client.listener.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        reader.connect(client.listener.socket.getsockname())
        reader.sendall(b"GET /detections HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b"200 OK" in reader.recv(100)
        output_path = tiny.with_name("out.jsonl")
        # Twice what the socket buffers, asyncio's 64 kB write buffer and the backlog hold.
        expected_size = output_path.stat().st_size + (160 << 10)
        wait_until(lambda: output_path.stat().st_size > expected_size)
