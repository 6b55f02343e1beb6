"""Kills rtiod's writers at seeded points, and verifies the model directory after each kill.

python tests/power_cuts.py --moments 200

Kill points are a scenario's writes and renames, up to --moments in total; the remainder are random times.
This process only forks: torch is imported once, and its threads never start here.
"""

import argparse
import os
import random
import shutil
import signal
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread, Timer

os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "OPENBLAS_NUM_THREADS"), "1")

import torch._dynamo  # noqa: F401 (the optimisers would import it in every child)

import rtiod.continual.base_phase
import rtiod.continual.update_network  # noqa: F401
from rtiod.cli import main
from rtiod.continual.learn import learn  # noqa: F401
from rtiod.versioning.export import export_version
from rtiod.versioning.replay_memory import ReplayMemory
from rtiod_runtime.api import Detector
from rtiod_runtime.backends.selection import resolve_backend_config
from rtiod_runtime.errors import ExitStatus
from rtiod_runtime.model_store.change_storage import read_change_log
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.report import read_report
from rtiod_runtime.updates import update_queue
from rtiod_runtime.updates.inbox import Inbox
from teaching import write_sign

STORED_MODELS = Path(__file__).with_name("models")
SCENARIOS = {
    "instant": "learn --new-classes {labels} --mode instant --check {labels} --keep-versions 1 --replay-per-class 2",
    "branch": "learn --new-classes {labels} --mode branch --steps 1 --keep-versions 1 --replay-per-class 2",
    "merge": "merge {pack}",
    "classes": "classes remove {known}",
    "train": "train --data {labels} --steps 1 --size 128x128 --replay-per-class 2",
    "export": "export --precision fp32",
    "serve": "serve {frame} --loop --realtime --update-every 1s --update-minutes 0.002 --out {model}/out.jsonl",
}
KILL_FRACTIONS = {
    "instant": 0.25,
    "branch": 0.15,
    "merge": 0.15,
    "classes": 0.1,
    "train": 0.15,
    "export": 0.1,
    "serve": 0.1,
}
WRITE_EVENTS = {"os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.chmod"}


def run_in_child(function, *arguments):
    """Return the exit status of `function` in a forked process, which leads a process group."""
    if not (child := os.fork()):
        os.setsid()
        try:
            status = function(*arguments) or 0
        except SystemExit as error:
            status = error.code or 0
        except BaseException:
            traceback.print_exc()
            status = 1
        os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def run_command(scenario, model, labels, at_write=None, at_seconds=None, write_count_path=None):
    writes = 0

    def kill_group():
        os.killpg(0, signal.SIGKILL)

    def count_write(event, arguments):
        nonlocal writes
        opened = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        # Heartbeat writes depend on timing, so they are not counted.
        if (opened or event in WRITE_EVENTS) and str(model) in str(arguments[0]) and not _is_in_heartbeat():
            writes += 1
            if writes - 1 == at_write:
                if opened:
                    with suppress(OSError):
                        os.close(os.open(arguments[0], arguments[2]))  # created, but still empty
                kill_group()

    def stop_when_learned():
        while all(attempt.outcome == "unfinished" for attempt in Inbox(ModelDirectory(model)).read_ledger().values()):
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGTERM)

    sys.addaudithook(count_write)
    if at_seconds is not None:
        Timer(at_seconds, kill_group).start()
    if scenario == "serve":
        update_queue._INBOX_SETTLE_SECONDS = 0.05
        Timer(0.5, Thread(target=stop_when_learned, daemon=True).start).start()
    # Another class on each run, since the first may have been removed before the kill.
    known = ModelDirectory(model).read_version().manifest.class_names[0]
    paths = {
        "labels": labels,
        "model": model,
        "frame": STORED_MODELS / "frame.png",
        "pack": STORED_MODELS / "format-3.rtiod",
    }
    words = [word.format(known=known, **paths) for word in SCENARIOS[scenario].split()]
    sys.argv, sys.stdout = ["rtiod", *words, f"--model={model}"], Path(os.devnull).open("w")  # noqa: SIM115
    sys.stderr = (model.parent / "log").open("a", buffering=1)
    try:
        main()
    finally:
        if write_count_path:
            write_count_path.write_text(str(writes))


def _is_in_heartbeat():
    return any(frame.f_code.co_name == "write_heartbeats" for frame, _ in traceback.walk_stack(None))


def verify_model(model):
    directory = ModelDirectory.open(model)
    for number in directory.list_version_numbers():
        version = directory.read_version(number)
        version.read_weights()
        ReplayMemory.read(version)
        read_change_log(version)
        if version.manifest.changes_sha256 and version.manifest.provenance.action in ("learn", "merge"):
            assert read_report(directory, number)
    export_version(
        directory, directory.read_version(), resolve_backend_config(directory.read_version().manifest, "cpu")
    )
    assert len(Detector(model, 0, threads=1)(STORED_MODELS / "frame.png"))


def prepare_model(root):
    write_sign(root / "labels/signs.json", "stop", images=2)
    directory = ModelDirectory(shutil.copytree(STORED_MODELS / "format-3", root / "model"))
    version = directory.read_version(2)
    # A class with a sign meaning never uses the general network, which would dominate the run time.
    stop, *others = version.manifest.classes
    classes = [stop.model_copy(update={"meaning": "regulatory--stop"}).with_id(stop.id), *others]
    for parent in (2, 3):  # so that there is something to prune
        directory.add_copy(version.path, version.manifest.model_copy(update={"parent": parent, "classes": classes}))
    verify_model(directory.path)
    shutil.copytree(root / "labels", directory.inbox_path)


def run_trial(root, scenario, moment):
    """Return whether the command was killed before its end, its number of writes, and its duration in seconds."""
    with TemporaryDirectory() as scratch:
        model, labels = shutil.copytree(root / "model", Path(scratch, "model")), root / "labels/signs.json"
        if scenario == "export":
            shutil.rmtree(model / "cache")
        write_count_path, started = Path(scratch, "write_count_path"), time.monotonic()
        status = run_in_child(run_command, scenario, model, labels, *moment, write_count_path)
        seconds = time.monotonic() - started
        problem = f"{scenario} at {moment}"
        assert status in (0, ExitStatus.rejected, -signal.SIGKILL), f"{problem}: {Path(scratch, 'log').read_text()}"
        assert run_in_child(verify_model, model) == 0, problem
        if status < 0:
            again = run_in_child(run_command, scenario, model, labels)
            assert again in (0, ExitStatus.rejected), f"{problem}: {Path(scratch, 'log').read_text()}"
            assert run_in_child(verify_model, model) == 0, problem
            assert not list(model.glob("versions/.partial-*")) or scenario in ("export", "serve"), problem
        with suppress(FileNotFoundError, ValueError):
            return status < 0, int(write_count_path.read_text()), seconds
        return status < 0, 0, seconds


def run_kill_trials(moments, workers):
    rng = random.Random(0)
    with TemporaryDirectory() as scratch, ProcessPoolExecutor(workers, get_context("fork")) as pool:
        root = Path(scratch)
        assert run_in_child(prepare_model, root) == 0
        baselines = {scenario: pool.submit(run_trial, root, scenario, (None, None)) for scenario in SCENARIOS}
        for scenario, baseline in baselines.items():
            _, writes, seconds = baseline.result()
            expected_count = max(1, round(moments * KILL_FRACTIONS[scenario]))
            at_writes = rng.sample(range(writes), min(expected_count, writes))
            planned, kill_count = [(index, None) for index in at_writes], 0
            while kill_count < expected_count:  # a time can fall after the end, and then does not count
                planned += [(None, rng.uniform(0, seconds)) for _ in range(expected_count - kill_count - len(planned))]
                futures = [pool.submit(run_trial, root, scenario, moment) for moment in planned]
                planned, kill_count = [], kill_count + sum(future.result()[0] for future in futures)
            print(
                f"{scenario}: whole after {kill_count} kills, with {len(at_writes)} of its {writes} writes tried",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moments", type=int, default=200)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    run_kill_trials(**vars(parser.parse_args()))
