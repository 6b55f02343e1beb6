"""Fixtures for the tests that drive the page in Chromium."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from rtiod.data.synthetic.drive import Drive
from rtiod_runtime.utils.images import write_image
from rtiod_runtime.utils.subprocesses import build_rtiod_command
from rtiod_runtime.utils.video_writer import VideoWriter
from support import find_program

PHONE_OPTIONS = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.fixture(autouse=True)
def run_jobs_at_normal_priority(monkeypatch):
    """With --background, a job would wait for the cores that other tests use."""
    monkeypatch.setattr(
        "rtiod_runtime.updates.jobs.build_rtiod_command",
        lambda *arguments: build_rtiod_command(*(argument for argument in arguments if argument != "--background")),
    )


@pytest.fixture(scope="module")
def open_page():
    """A context manager that also asserts no script error, no injected markup and no request to another server."""
    executable_path = find_program("chromium")

    @contextmanager
    def open_in_browser(client, url=None, is_phone=False, **options):
        base_url, requested_urls, errors = str(client.base_url), [], []
        with browser.new_context(**(PHONE_OPTIONS if is_phone else {}), **options) as context:
            context.set_default_timeout(60_000)
            page = context.new_page()
            page.on("request", lambda request: requested_urls.append(request.url))
            page.on("pageerror", lambda error: errors.append(error))
            page.goto(url or base_url)
            yield page
            assert (page.title(), errors) == ("rtiod", [])
            assert all(requested_url.startswith((base_url, "data:")) for requested_url in requested_urls)
            page.unroute_all(behavior="ignoreErrors")

    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        browser = playwright.chromium.launch(executable_path=executable_path, args=["--disable-gpu"])
        yield open_in_browser


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    """A static 2 Hz video of a flood sign, which the starter does not know, and a stop sign. `xyxy` boxes the first."""
    directory = tmp_path_factory.mktemp("scene")
    frame = Drive(["flood", "stop"], ["flood", "stop"], seed=2).render_frame(1.0)
    with VideoWriter(directory / "static.mp4", 2) as writer:
        for _ in range(4):
            writer.write(frame.read())
    left, top, right, bottom = (xyxy := frame.xyxy[frame.labels == 0][0]).astype(int)
    write_image(directory / "flood.png", frame.read()[top - 4 : bottom + 4, left - 4 : right + 4])
    write_image(directory / "frame.png", frame.read())
    paths = {"video": directory / "static.mp4", "frame": directory / "frame.png", "image": directory / "flood.png"}
    return SimpleNamespace(**paths, xyxy=xyxy.astype(float))
