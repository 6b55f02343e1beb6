"""The page's status display, access control and class list, in Chromium."""

import os
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from playwright.sync_api import expect

from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.update_status import publish_update_status
from support import run_rtiod, wait_until
from web_support import READ_TOKEN, WRITE_TOKEN, get_class_names, start_web_server

MARKUP = '<img src=x onerror="document.title=1">'


def test_page_follows_server_state_and_renders_names_as_text(open_page, model, scene):
    directory = ModelDirectory(model)
    with start_web_server(model, scene.video) as client, open_page(client) as page:
        expect(page.get_by_role("list", name="Detections")).to_contain_text("stop")
        expect(page.locator("#inbox")).to_contain_text("Empty")
        directory.inbox_path.mkdir()
        (directory.inbox_path / f"{MARKUP}.zip").touch()
        expect(page.locator("#inbox")).to_contain_text(f"{MARKUP}.zipwaiting")
        expect(page.locator("#inbox")).not_to_contain_text("--update-every")
        group = page.locator("#classes summary", has_text="mandatory")
        group.press("Enter")

        with publish_update_status(directory, MARKUP):
            expect(page.locator("#activity")).to_contain_text(f"Learn {MARKUP}")
            run_rtiod("classes", "rename", "stop", MARKUP, "--model", model)
        expect(page.locator(".label", has_text=MARKUP)).to_be_visible()
        expect(page.locator("#classes")).to_contain_text(MARKUP)
        expect(page.locator("#versions li")).to_have_count(2)
        expect(group).to_be_focused()

        (model / "inbox.json").write_text("{")
        expect(page.locator("#inbox")).to_contain_text("inbox.json is damaged")
        page.context.set_offline(True)
        expect(page.locator("#health")).to_have_text("not connected")
        page.context.set_offline(False)
        expect(page.locator("#health")).to_have_text("ok")


def test_labels_on_phone_avoid_stacked_boxes(open_page, tiny, scene):
    boxes = [[600, 100 + 62 * row, 660, 160 + 62 * row] for row in range(3)]

    def inject_detections(route):
        view = route.fetch(url=route.request.url.partition("?")[0]).json()
        detections = [{"class": "speed limit 50", "score": 0.9, "box": box} for box in boxes]
        route.fulfill(json=view | {"detections": detections, "unnamed": []})

    def is_overlapping(first, second):
        return all(
            first[start] < second[start] + second[size] and second[start] < first[start] + first[size]
            for start, size in (("x", "width"), ("y", "height"))
        )

    with start_web_server(tiny, scene.video) as client, open_page(client, is_phone=True) as page:
        page.route("**/view*", inject_detections)
        expect(page.locator(".label", has_text="speed limit 50")).to_have_count(3)
        labels, outlines = ([node.bounding_box() for node in page.locator(name).all()] for name in (".label", ".box"))
        for label in labels:
            assert label["height"] >= 18
            assert not any(is_overlapping(label, other) for other in outlines + labels if other is not label)
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_page_with_read_token_unlocks_and_reports_changed_token(open_page, tiny, video, monkeypatch):
    credentials = {"username": "any", "password": READ_TOKEN}
    with (
        start_web_server(tiny, video, token=READ_TOKEN, write_token=WRITE_TOKEN) as client,
        open_page(client, http_credentials=credentials) as page,
    ):
        expect(page.locator(".rates")).to_contain_text("skipped")
        expect(page.get_by_role("button", name="Next frame")).to_have_count(0)
        for token in ("wrong", WRITE_TOKEN):
            page.get_by_label("Write token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator("#alerts p")).to_have_count(int(token == "wrong"))
        page.get_by_role("button", name="Next frame").click()
        page.get_by_label("Position").fill("0")
        expect(page.locator(".rates")).to_contain_text("0:00.00")
        page.locator("h1").click()
        for key in ("ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft"):
            page.keyboard.press(key)
        expect(page.locator(".rates")).to_contain_text("0:00.08")

        monkeypatch.setitem(vars(client.listener), "write_token", new_token := "n" * 16)
        expect(page.locator("#warnings")).to_contain_text("token has changed")
        page.get_by_label("Token").fill(new_token)
        page.keyboard.press("Enter")
        expect(page.locator("#health")).to_have_text("ok")


def test_page_from_other_account_is_read_only_without_printed_link(open_page, tiny, monkeypatch):
    monkeypatch.setattr("rtiod_runtime.web.authentication.find_peer_uid", lambda *_: os.geteuid() + 1)
    with start_web_server(tiny) as client, open_page(client) as page:
        expect(page.get_by_label("Write token")).to_be_visible()
        page.goto(client.listener.write_url)
        expect(page.get_by_role("button", name="Teach from images")).to_be_visible()
        assert page.url == client.listener.url
        page.reload()
        expect(page.get_by_role("button", name="Teach from images")).to_be_visible()


def test_other_site_in_browser_cannot_read_frames_or_write(open_page, tiny, scene):
    class EmptyPageHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    script = """url => Promise.all([
        fetch(url + "sources/0/view"),
        Object.assign(new Image(), {src: url + "sources/0/frame.jpg"}).decode(),
        fetch(url + "teach/picture?class=a", {method: "POST", mode: "no-cors", body: new Blob([])}),
    ].map((request) => request.then(() => "read", () => "blocked")))"""
    with (
        start_web_server(tiny, scene.video) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), EmptyPageHandler) as other_site,
        open_page(client) as page,
    ):
        Thread(target=other_site.serve_forever, daemon=True).start()
        other_page = page.context.new_page()
        other_page.goto(f"http://127.0.0.1:{other_site.server_port}/")
        assert page.evaluate(script, client.listener.url) == ["read"] * 3
        assert other_page.evaluate(script, client.listener.url) == ["blocked"] * 3
        other_site.shutdown()


def test_class_list_edits_are_confirmed_sent_once_and_move_no_rows(open_page, model):
    with start_web_server(model) as client, open_page(client) as page:
        original_names, search, dialog = get_class_names(client), page.get_by_role("searchbox"), page.locator("dialog")
        search.fill("*")
        page.get_by_role("button", name="Add all").click()
        expect(dialog).to_contain_text(re.compile(r"Add \d{3} classes\?"))
        page.keyboard.press("Enter")  # Cancel has the focus
        search.fill("roundabout warn")
        page.get_by_role("button", name="Add warning--roundabout", exact=True).dblclick()
        expect(page.get_by_role("button", name="Remove warning--roundabout", exact=True)).to_be_visible()

        search.fill("speed limit")
        neighbour = page.get_by_role("button", name="Remove speed limit 50", exact=True)
        expected_bounds = neighbour.bounding_box()
        page.get_by_role("button", name="Remove speed limit 30", exact=True).dblclick()
        dialog.get_by_role("button", name="Remove").press("Enter")
        expect(page.locator("#classes .removed").last).to_be_visible()
        assert neighbour.bounding_box() == expected_bounds
        expect(page.get_by_role("button", name="Undo Remove")).to_be_visible()
        page.keyboard.press("Tab")
        expect(page.get_by_role("button", name="Undo Remove")).to_be_focused()

        page.get_by_role("button", name="Rename speed limit 50").click()
        page.keyboard.type("fifty")
        page.keyboard.press("Enter")
        expected_names = original_names - {"speed limit 30", "speed limit 50"} | {"fifty", "warning--roundabout"}
        wait_until(lambda: get_class_names(client) == expected_names)
        assert len(client.get("updates").json()["jobs"]) == 3


def test_running_job_shows_estimate_and_can_be_cancelled(open_page, tiny, monkeypatch):
    monkeypatch.setattr("rtiod_runtime.updates.jobs.build_rtiod_command", lambda *_: ["sleep", "600"])
    with (
        start_web_server(tiny) as client,
        open_page(client) as page,
        publish_update_status(ModelDirectory(tiny), "cones.json") as status,
    ):
        client.post("rollback", json={})
        status.remaining_seconds = 180
        card = page.locator(".job", has_text="Go back")
        expect(card).to_contain_text("about 3 min left")
        page.get_by_role("button", name="Cancel").click()
        expect(card).to_contain_text("cancelled")
