"""The inbox's ledger, and the extraction of zip files."""

import os
import stat
import zipfile

import pytest

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.report import Report
from rtiod_runtime.updates.inbox import Inbox
from rtiod_runtime.updates.inbox_items import prepare_item_arguments
from rtiod_runtime.updates.jobs import JobResult
from support import read_directory_contents


@pytest.fixture
def inbox(tiny):
    return Inbox(ModelDirectory(tiny))


@pytest.fixture
def output_directory(tmp_path):
    (path := tmp_path / "output").mkdir()
    return path


def create_files(inbox, *names, content="1"):
    paths = [inbox.path / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return paths


def record_attempt(inbox, item, state, **fields):
    inbox.finish_attempt(item, inbox.begin_attempt(item), JobResult(state=state, **fields))


def get_outcomes(inbox):
    return {item.name: item.outcome for item in inbox.get_overview()[0]}


def create_zip(path, *entries):
    with zipfile.ZipFile(path, "w") as archive:
        for entry in entries:
            archive.writestr(entry, "1")
    return path


def test_waiting_items_after_attempt_return_only_on_change(inbox):
    names = "accepted.json", "refused.json", "crashing.json", "stopped.json", ".hidden.json", "images/a.jpg"
    accepted, refused, crashing, cancelled, *_ = create_files(inbox, *names)
    assert inbox.list_waiting_items() == [accepted, crashing, refused, cancelled]
    for item, state in ((accepted, "done"), (refused, "refused"), (cancelled, "cancelled")):
        record_attempt(inbox, item, state)
    for state in ("failed", "interrupted", "failed", "interrupted", "failed"):
        assert inbox.list_waiting_items() == [crashing]
        record_attempt(inbox, crashing, state)
    assert inbox.list_waiting_items() == []
    create_files(inbox, "images/b.jpg")
    assert inbox.list_waiting_items() == [crashing, refused]
    accepted.write_text("2")
    assert accepted in inbox.list_waiting_items()


def test_item_after_three_power_cuts_is_unfinished(inbox, tiny):
    (item,) = create_files(inbox, "crashing.json")
    for _ in range(3):
        restarted_inbox = Inbox(ModelDirectory(tiny))
        assert restarted_inbox.list_waiting_items() == [item]
        restarted_inbox.begin_attempt(item)
    assert get_outcomes(inbox) == {"crashing.json": "unfinished"}


def test_item_with_non_utf8_name_is_learned_once(inbox):
    for item in create_files(inbox, *map(os.fsdecode, (b"stra\xdfe.json", b"stra\xe4e.json"))):
        assert item in inbox.list_waiting_items()
        record_attempt(inbox, item, "done")
    assert inbox.list_waiting_items() == []


def test_overview_after_attempts_lists_current_outcomes(inbox):
    learned, deleted, running, rejected = create_files(inbox, "a.json", "deleted.json", "running.zip", "rejected.rtiod")
    create_files(
        inbox, "notes.pdf", "street.png", "close-ups/cone/0001.jpg", "camera/IMG_0001.jpg", "images/train/a.jpg"
    )
    create_files(inbox, "b.json", content='{"file": "shots/tree.jpg"}')
    create_files(inbox, "shots/tree.jpg")
    assert get_outcomes(inbox)["a.json"] == "waiting"
    report = Report(version=2, parent=1, model_id="", source="", created="", step="instant", warnings=["now FP32"])
    record_attempt(inbox, learned, "done", report=report)
    record_attempt(inbox, deleted, "done")
    record_attempt(inbox, rejected, "rejected")
    deleted.unlink()
    inbox.begin_attempt(running)
    assert get_outcomes(inbox) == {
        "a.json": "learned",
        "running.zip": "learning",
        "rejected.rtiod": "kept aside",
        **dict.fromkeys(("b.json", "close-ups"), "waiting"),
        **dict.fromkeys(("notes.pdf", "street.png", "camera", "images"), "ignored"),
    }
    assert inbox.list_items()[learned].warnings == ["now FP32"]


def test_damaged_ledger_is_reported_and_blocks_learning(inbox, tiny):
    create_files(inbox, "a.json")
    (tiny / "inbox.json").write_text("{")
    assert "inbox.json is damaged" in inbox.get_overview()[1]
    with pytest.raises(RtiodError):
        inbox.list_waiting_items()


def test_zip_of_dataset_directory_is_learned_from_that_directory(tmp_path, output_directory):
    archive = create_zip(tmp_path / "a.zip", "set/signs.json", "set\\images\\1.jpg", "__MACOSX/set/._signs.json")
    root = output_directory / "a.zip/set"
    assert prepare_item_arguments(archive, output_directory) == ["learn", f"--new-classes={root}"]
    assert set(read_directory_contents(output_directory)) == {root / "signs.json", root / "images/1.jpg"}


def test_zip_of_class_directory_keeps_class_name(tmp_path, output_directory):
    archive = create_zip(tmp_path / "a.zip", "cone/IMG_0001.jpg")
    assert prepare_item_arguments(archive, output_directory) == ["learn", f"--new-classes={output_directory}/a.zip"]


def test_invalid_zip_is_refused_before_extraction(tmp_path, output_directory, monkeypatch):
    monkeypatch.setattr("rtiod_runtime.updates.inbox_items.MAX_UNZIPPED_BYTES", 2)
    archive, link = tmp_path / "a.zip", zipfile.ZipInfo("link.json")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    for entries, expected_cause in [
        (["a.json", "../up.json"], "outside path"),
        (["..\\up.json"], "outside path"),
        ([str(tmp_path / "absolute.json")], "outside path"),
        ([link], "a link"),
        (["a.json", "b.json", "c.json"], "contains over"),
    ]:
        with pytest.raises(RtiodError, match=expected_cause):
            prepare_item_arguments(create_zip(archive, *entries), output_directory)
    archive.write_bytes(create_zip(archive, "a.json").read_bytes()[:-9])
    with pytest.raises(RtiodError, match="cannot be unzipped"):
        prepare_item_arguments(archive, output_directory)
    assert not list(output_directory.iterdir())
