"""The update queue: ordering, persistence, cancellation, and learning from the inbox."""

import os
import shutil
import sys
import zipfile
from contextlib import contextmanager
from threading import Event

import psutil
import pytest

from rtiod.data.coco_writer import write_coco
from rtiod.data.synthetic.drive import Drive
from rtiod_runtime.errors import BusyError, RtiodError
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.update_status import UpdateStatus, estimate_remaining_seconds
from rtiod_runtime.updates.inbox import Inbox
from rtiod_runtime.updates.job_store import JobRequest
from rtiod_runtime.updates.update_queue import UpdateQueue
from rtiod_runtime.web.teaching.examples import create_thumbnail
from support import SIGNS, read_directory_contents, run_failing, run_rtiod, start_serve, wait_until


@contextmanager
def run_queue(model, inbox_interval_seconds=None):
    queue = UpdateQueue(ModelDirectory(model), inbox_interval_seconds, None, stop := Event())
    queue.start()
    try:
        yield queue
    finally:
        stop.set()
        queue.join()


@pytest.fixture
def hanging_child(monkeypatch):
    """Make every job block until it is killed."""
    command = [sys.executable, "-Sc", "import time; time.sleep(600)"]
    monkeypatch.setattr("rtiod_runtime.updates.jobs.build_rtiod_command", lambda *_: command)


def submit_rollback(queue, number, **options):
    return queue.submit_job("Roll back", JobRequest(operation="rollback", operands=[str(number)]), **options)


def get_states(queue):
    return [job.state for job in queue.list_jobs()]


def get_outcomes(inbox):
    return {item.name: item.outcome for item in inbox.list_items().values()}


def test_jobs_behind_other_writer_wait_and_run_in_order(tiny, monkeypatch):
    monkeypatch.setattr("rtiod_runtime.updates.update_queue.MAX_WAITING_JOBS", 2)
    with run_queue(tiny) as queue:
        with ModelDirectory(tiny).lock_for_writing():
            for number in (1, 7):
                submit_rollback(queue, number)
            with pytest.raises(BusyError):
                submit_rollback(queue, 2)
            assert get_states(queue) == ["waiting", "waiting"]
        wait_until(lambda: get_states(queue) == ["done", "refused"])
    first, second = queue.list_jobs()
    assert (first.previous, first.version, first.can_undo) == (2, 1, True)
    assert "no version 7" in second.message
    assert str(tiny) not in second.message


def test_pending_jobs_after_restart_run_with_their_inputs(tiny, hanging_child, monkeypatch):
    with run_queue(tiny) as queue:
        submit_rollback(queue, 1)
        submit_rollback(queue, 2, write_inputs=lambda directory: (directory / "example.png").touch())
        wait_until(lambda: get_states(queue) == ["running", "waiting"])
        assert UpdateQueue(ModelDirectory(tiny), None, None, Event()).list_jobs() == []  # a second server
    assert len(list(tiny.rglob("example.png"))) == 1
    monkeypatch.undo()
    with run_queue(tiny) as queue:
        wait_until(lambda: get_states(queue) == ["done", "done"])
    assert [(job.id, job.version) for job in queue.list_jobs()] == [(1, 1), (2, 2)]
    assert not list(tiny.rglob("example.png"))


def test_cancel_running_and_waiting_jobs_changes_nothing(tiny, hanging_child):
    with run_queue(tiny) as queue:
        jobs = [submit_rollback(queue, 1) for _ in range(2)]
        wait_until(lambda: get_states(queue) == ["running", "waiting"])
        for job in reversed(jobs):
            queue.cancel_job(job.id)
        wait_until(lambda: get_states(queue) == ["cancelled", "cancelled"])
        with pytest.raises(RtiodError, match="already finished"):
            queue.cancel_job(jobs[0].id)
    with run_queue(tiny) as queue:
        assert get_states(queue) == ["cancelled", "cancelled"]
    assert ModelDirectory(tiny).read_current_number() == 2


def test_undo_by_rollback_after_later_change_is_refused(tiny):
    with run_queue(tiny) as queue:
        queue.submit_job("Undo", JobRequest(operation="rollback", operands=["1"], required_version=3))
        wait_until(lambda: get_states(queue) == ["refused"])
    assert ModelDirectory(tiny).read_current_number() == 2


def test_estimate_remaining_seconds_extrapolates_measured_rate():
    first, latest = (
        UpdateStatus(source="", stage="", progress=progress, elapsed_seconds=seconds)
        for progress, seconds in ((0.1, 30), (0.4, 90))
    )
    assert estimate_remaining_seconds(first, first) is None
    assert estimate_remaining_seconds(first, latest) == pytest.approx(120)


def test_serve_inbox_after_partial_copy_and_killed_learner_learns_item(model, frames, tmp_path, monkeypatch):
    write_coco(labels := tmp_path / "known.json", [ClassInfo(name=name) for name in SIGNS], frames[:2])
    script = "from rtiod_runtime.updates import update_queue; update_queue._INBOX_SETTLE_SECONDS = 0; "
    script += "from rtiod.cli import main; main()"
    monkeypatch.setattr("support.build_command", lambda *parts: [sys.executable, "-c", script, *map(str, parts)])
    inbox = Inbox(ModelDirectory(model))
    shutil.copy(labels, inbox.path)
    with start_serve(tmp_path, "--port", 0, "--model", model, "--update-every", "0.2s") as server:
        process = psutil.Process(server.process.pid)
        wait_until(lambda: get_outcomes(inbox) == {labels.name: "refused"}, 240)
        assert "is missing" in inbox.read_ledger()[labels.name].message
        shutil.copytree(labels.with_suffix(""), tmp_path / "staged").rename(inbox.path / labels.stem)
        expected_contents = read_directory_contents(inbox.path)

        wait_until(process.children)
        process.children()[0].kill()
        wait_until(lambda: "killed by signal 9" in server.read_log())
        wait_until(lambda: get_outcomes(inbox) == {labels.name: "learned"}, 240)
        assert not any("torch" in mapping.path for mapping in process.memory_maps())
        wait_until(lambda: "Serving version 2" in server.read_log())
    assert ModelDirectory(model).list_version_numbers() == [1, 2]
    assert read_directory_contents(inbox.path) == expected_contents


def test_inbox_pack_and_zip_are_learned_until_removed_or_rolled_back(model, taught, monkeypatch):
    monkeypatch.setattr("rtiod_runtime.updates.update_queue._INBOX_SETTLE_SECONDS", 0)
    directory, zip_name = ModelDirectory(model), "stra\\xdfe.zip"
    inbox = Inbox(directory)
    run_rtiod("pack", "--model", taught, "--out", pack := model.with_name("van.rtiod"))
    shutil.copy(pack, inbox.path)
    frame = Drive(["campsite"], ["campsite"], seed=0).render_frame(2)
    with zipfile.ZipFile(inbox.path / os.fsdecode(b"stra\xdfe.zip"), "w") as archive:
        archive.writestr("campsite/0001.jpg", create_thumbnail(frame.read(), frame.xyxy[0]))
    with run_queue(model, 3600) as queue:
        wait_until(lambda: len(queue.list_jobs()) == 2 and not queue.list_jobs()[1].is_pending, 240)
    assert get_outcomes(inbox) == {"van.rtiod": "learned", zip_name: "learned"}
    assert {"campsite", "flood", "charging point"} <= set(directory.read_version().manifest.class_names)

    run_rtiod("classes", "remove", "campsite", "--model", model)
    assert get_outcomes(inbox) == {"van.rtiod": "learned", zip_name: "undone"}
    run_rtiod("rollback", "--to", 1, "--model", model)
    assert get_outcomes(inbox) == {"van.rtiod": "undone", zip_name: "undone"}


def test_serve_update_interval_without_unit_is_refused(tiny, photo):
    assert "30m" in run_failing("serve", photo, "--model", tiny, "--update-every", "30")
