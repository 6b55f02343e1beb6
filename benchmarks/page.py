"""From a click in the page until the new class is served, on that vehicle and on a peer, through a real Mosquitto.

python benchmarks/page.py DATA/video/highway.mp4

It teaches a synthetic sign, and a car of the video as a new class of the general network. Both streams keep playing.
"""

import argparse
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from rtiod import Detector
from rtiod.data.synthetic.route import FPS, FRAMES_PER_SIGN, ROUTE, generate_route_frames, write_drive

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from fleet_support import FLEET_KEY, FleetBroker
from support import run_rtiod, start_serve, wait_until
from web_support import wait_for_job

CAR_POSITION, CAR_POINT = 2.0, [100, 320]  # seconds into the highway video, and pixels
STRIDE = 5  # both vehicles share this machine's cores


def measure_teaching(
    root: Path, starter: Path, video: Path, position: float, selection: dict[str, list[float]], name: str
) -> None:
    """Teach the selected object with its tracked neighbours, then undo it."""
    with ExitStack() as cleanup:
        broker, clients = cleanup.enter_context(FleetBroker().run()), []
        for vehicle_id in ("teacher", "peer"):
            model = shutil.copytree(starter, root / vehicle_id / "model")
            options = ("--model", model, "--port", 0, "--fleet", broker.url, "--vehicle-id", vehicle_id)
            source = (video, "--loop", "--realtime", "--stride", STRIDE)
            server = cleanup.enter_context(start_serve(model.parent, *source, *options, RTIOD_FLEET_KEY=FLEET_KEY))
            client = httpx.Client(base_url=server.wait_for_url(), trust_env=False, timeout=60)
            clients.append(cleanup.enter_context(client))
            wait_until(server.read_records)
        teacher, start_time = clients[0], time.monotonic()

        def wait_for_class(client: httpx.Client) -> float:
            wait_until(lambda: name in client.get("model").text)
            return time.monotonic() - start_time

        clip = teacher.post("clips", json={"position": position}).json()
        boxes = teacher.post(f"clips/{clip['id']}/{clip['start']}/track", json=selection).json()["boxes"]
        tracked = time.monotonic() - start_time
        teacher.post("teach", json={"class": name, "boxes": boxes}).raise_for_status()
        with ThreadPoolExecutor(2) as executor:
            own, peer = executor.map(wait_for_class, clients)
        start_time = time.monotonic()
        undo = wait_for_job(teacher, teacher.post("jobs/1/undo"))
        undone = time.monotonic() - start_time
    print(
        f"{name}, {len(boxes)} boxes: tracked after {tracked:.1f} s, served after {own:.1f} s, "
        f"on the peer after {peer:.1f} s; the undo is {undo['state']} after {undone:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("highway", type=Path)
    highway = parser.parse_args().highway
    frame_index = 2 * FRAMES_PER_SIGN - 5
    frame = next(islice(generate_route_frames(), frame_index, None))
    sign_box = frame.xyxy[frame.labels == ROUTE.index("flood")][0].tolist()
    with TemporaryDirectory() as temporary_path:
        root = Path(temporary_path)
        run_rtiod("init", "--model", starter := root / "starter")
        Detector(starter)  # exports once, which is not part of teaching
        measure_teaching(
            root / "sign", starter, write_drive(root / "drive.mp4"), frame_index / FPS, {"box": sign_box}, "flood"
        )
        measure_teaching(root / "object", starter, highway, CAR_POSITION, {"point": CAR_POINT}, "escort vehicle")


if __name__ == "__main__":
    main()
