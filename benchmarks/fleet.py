"""Fleet replication through a real Mosquitto.

python benchmarks/fleet.py latency      from `learn` returning until four `serve` processes report the class
python benchmarks/fleet.py convergence  simulated vehicles: real connections and signatures, in-memory models
python benchmarks/fleet.py scaling      time and memory of `rtiod sync` on a new vehicle, for N and 10 N changes
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.synchronize import Barrier
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from rtiod import learn
from rtiod.data.synthetic.drive import Drive
from rtiod.data.synthetic.route import write_new_signs
from rtiod.data.synthetic.signs import NEW_SIGNS
from rtiod_runtime.fleet.service import FleetService, fetch_fleet_status
from rtiod_runtime.model_store.change import Change
from rtiod_runtime.model_store.change_log import ChangeLog
from rtiod_runtime.model_store.change_storage import read_change_log
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.utils.progress import console
from rtiod_runtime.utils.video_writer import VideoWriter

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from change_factories import create_empty_log, record_examples
from fleet_support import FLEET_KEY, FleetBroker, MemoryReplica
from support import build_command, run_rtiod, wait_until

_RECEIVER_COUNT = 4
_FPS = 5
# In one process, hundreds of threads would measure contention for the interpreter lock instead.
_VEHICLES_PER_PROCESS = 2
_TIMEOUT_SECONDS = 600


def create_changes(log: ChangeLog, count: int) -> list[Change]:
    """Each change teaches a new class from two synthetic embeddings."""
    empty = ChangeLog(replace(log.base, embeddings=None))
    return [record_examples(empty, f"class {index}", index).list_changes()[0] for index in range(count)]


def wait_for_class(process: subprocess.Popen[str], name: str) -> float:
    """Return the monotonic time of the first output line with a detection of `name`."""
    assert process.stdout
    for line in process.stdout:
        if any(detection["class"] == name for detection in json.loads(line)["detections"]):
            return time.monotonic()
    raise RuntimeError(f"serve ended before it reported {name}")


def measure_latency(url: str, root: Path) -> None:
    """The teaching vehicle is a fifth `serve`, which publishes the change that `learn` stores in its directory."""
    name, video_path = next(iter(NEW_SIGNS)), root / "drive.mp4"
    write_new_signs(root / "labels/signs.json", images=10)
    with VideoWriter(video_path, _FPS) as writer:
        for _ in range(10 * _FPS):
            writer.write(Drive([name], [name], seed=2).render_frame(0).read())
    run_rtiod("init", "--model", root / "teacher")
    run_rtiod("export", "--model", root / "teacher")
    names = ["teacher", *(f"van-{index}" for index in range(_RECEIVER_COUNT))]
    with ThreadPoolExecutor(len(names)) as pool, ExitStack() as cleanup:
        arrival_times = []
        for vehicle_id in names:
            if vehicle_id != "teacher":
                shutil.copytree(root / "teacher", root / vehicle_id)
            options = ("--model", root / vehicle_id, "--fleet", url, "--vehicle-id", vehicle_id, "--loop", "--realtime")
            command = build_command("serve", video_path, *options)
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
            cleanup.callback(process.wait)
            cleanup.callback(process.terminate)
            arrival_times.append(pool.submit(wait_for_class, process, name))

        def count_streaming_vehicles() -> int:
            return sum("up" in vehicle.sources.values() for vehicle in fetch_fleet_status(url).vehicles)

        wait_until(lambda: count_streaming_vehicles() == len(names), 120)
        learn(root / "labels/signs.json", root / "teacher")
        start_time = time.monotonic()
        seconds = [future.result(60) - start_time for future in arrival_times[1:]]
    print(f"Seconds until each vehicle reports the class, at {_FPS} frames a second: {np.round(sorted(seconds), 2)}")


def run_vehicles(url: str, replicas: dict[str, MemoryReplica], expected: dict[str, bytes], barrier: Barrier) -> None:
    """Replicate until `replicas` have `expected`, and stay connected until every process has reached `barrier`."""
    with ExitStack() as cleanup:
        for vehicle_id, replica in replicas.items():
            cleanup.enter_context(FleetService(replica, url, vehicle_id).run_in_background())
        wait_until(lambda: all(replica.changes == expected for replica in replicas.values()), _TIMEOUT_SECONDS)
        barrier.wait(_TIMEOUT_SECONDS)


def measure_convergence(url: str, vehicle_count: int, change_count: int) -> None:
    """Every vehicle starts with its own fraction of the changes, and all connect at once."""
    changes = create_changes(create_empty_log(), change_count)
    replicas = [(f"van-{index}", MemoryReplica(changes[index::vehicle_count])) for index in range(vehicle_count)]
    group_starts = range(0, vehicle_count, _VEHICLES_PER_PROCESS)
    groups = [replicas[start : start + _VEHICLES_PER_PROCESS] for start in group_starts]
    expected = {change.id: change.content for change in changes}
    context, console.quiet = multiprocessing.get_context("fork"), True
    barrier = context.Barrier(len(groups) + 1)
    processes = [context.Process(target=run_vehicles, args=(url, dict(group), expected, barrier)) for group in groups]
    start_time = time.monotonic()
    for process in processes:
        process.start()
    barrier.wait(_TIMEOUT_SECONDS)
    seconds = time.monotonic() - start_time
    for process in processes:
        process.join()
    cpu_seconds = (os.times().children_user + os.times().children_system) / vehicle_count
    print(f"{vehicle_count} vehicles converged on {change_count} changes in {seconds:.1f} s.")
    print(f"They ran in {len(groups)} processes, and each vehicle took {cpu_seconds:.2f} CPU s.")


def measure_scaling(url: str, root: Path, change_count: int) -> None:
    for count in (0, change_count // 10, change_count):
        run_rtiod("init", "--model", model_path := root / str(count))
        directory = ModelDirectory(model_path)
        changes = create_changes(read_change_log(directory.read_version()), count)
        FleetService(MemoryReplica(changes), f"{url}/{count}", "author").exchange_once()
        start_time = time.monotonic()
        command = build_command("sync", "--fleet", f"{url}/{count}", "--model", model_path)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            usage = os.wait4(process.pid, 0)[2]
        seconds = time.monotonic() - start_time
        assert len(read_change_log(directory.read_version()).changes) == count
        cpu_seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
        print(f"{count:5} changes: {seconds:.2f} s, {cpu_seconds:.2f} CPU s, {megabytes:.0f} MB peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["latency", "convergence", "scaling"])
    parser.add_argument("--vehicles", type=int, default=200)
    parser.add_argument("--changes", type=int, default=1000)
    arguments = parser.parse_args()
    os.environ["RTIOD_FLEET_KEY"] = FLEET_KEY
    with FleetBroker().run() as broker, TemporaryDirectory() as root:
        if arguments.case == "latency":
            measure_latency(broker.url, Path(root))
        elif arguments.case == "convergence":
            measure_convergence(broker.url, arguments.vehicles, arguments.changes)
        else:
            measure_scaling(broker.url, Path(root), arguments.changes)


if __name__ == "__main__":
    main()
