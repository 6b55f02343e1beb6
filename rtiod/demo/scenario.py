"""The demo: one vehicle misses two signs, learns them, and a second vehicle receives them through the fleet."""

import os
import secrets
import shutil
import sys
import time
import webbrowser
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from rtiod.continual.class_edits import add_classes
from rtiod.data.coco_writer import write_coco
from rtiod.data.dataset import LabelledImage
from rtiod.data.synthetic.route import FPS, ROUTE, generate_new_sign_frames, generate_route_frames
from rtiod.data.synthetic.signs import NEW_SIGNS
from rtiod.demo.broker import run_broker
from rtiod.demo.comparison import ClassCounts, count_detections, render_comparison
from rtiod.demo.road_users import ROAD_USERS, add_road_users
from rtiod.demo.vehicle import Vehicle, run_vehicle
from rtiod.versioning.init import init
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.drawing import annotate_frame
from rtiod_runtime.utils.images import write_image
from rtiod_runtime.utils.output_paths import IMAGE_FILE, VIDEO_FILE, FileKind, OutputGuard, match_prefix
from rtiod_runtime.utils.progress import console
from rtiod_runtime.utils.video_writer import VideoWriter
from rtiod_runtime.web.frame_views import encode_data_url
from rtiod_runtime.web.schemas import Guide, GuideStep
from rtiod_runtime.web.teaching.examples import create_thumbnail

IMAGE_FILENAME, VIDEO_FILENAME = "before-after.jpg", "before-after.mp4"
ROAD_USERS_FILENAME = "road-users.jpg"
_ROAD_USERS_FRAME_INDEX = 22
_USER_TAUGHT_SIGN = "campsite"
_TRAINING_FRAME_COUNT = 10
_INTRO_SECONDS = 5  # for both new signs to pass undetected
_MIN_RECALL = 0.8
_DEMO_LABELS = FileKind(
    "the demo's labels",
    (".json",),
    match_prefix('{"images": [{"id": 0, "file_name": "signs/00000.jpg", "width": 960, '),
)


@contextmanager
def run_demo(
    output_directory: Path, minutes: float | None, port: int, interactive: bool
) -> Iterator[list[ClassCounts]]:
    """Both vehicles stream until the context ends. If `interactive`, a browser shows the first one's page."""
    labels_path = _claim_outputs(output_directory)
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(TemporaryDirectory(prefix="rtiod-")))
        pool = cleanup.enter_context(ThreadPoolExecutor(1))
        starter = init(root / "van-1", "starter")
        export = pool.submit(_detect_frames, starter, [])  # runs while the frames are drawn
        frames, examples = _write_drive(root / "drive.mp4"), generate_new_sign_frames(_TRAINING_FRAME_COUNT)
        write_coco(labels_path, [ClassInfo(name=name) for name in NEW_SIGNS], examples)
        export.result()
        before = pool.submit(_detect_frames, starter, frames)
        first, second = _start_vehicles(cleanup, root, port, minutes)

        steps = _build_guide_steps(frames)
        first.show_guide(Guide(steps=steps, current=0))
        console.print(f"Watch the stream at {first.url}")
        console.print(f"It misses {' and '.join(map(repr, NEW_SIGNS))}.")
        if interactive:
            _open_browser(first.url)
            time.sleep(_INTRO_SECONDS)

        first.show_guide(Guide(steps=steps, current=1))
        console.print(f"Teaching them from the {len(examples)} frames of {labels_path}.")
        for label, name in enumerate(NEW_SIGNS):
            first.teach_class(name, label, examples)
        start_time = time.monotonic()
        second_version = second.wait_for_classes(NEW_SIGNS)
        replication = f"van-2 served them {time.monotonic() - start_time:.1f} s later; its page is at {second.url}"
        console.print(replication)

        first.show_guide(Guide(steps=steps, current=2))
        console.print("Comparing the versions on this road, which none has trained on.")
        second_run = pool.submit(_detect_frames, second_version, frames)
        after = _detect_frames(first.directory.read_version(), frames)
        video_path = output_directory / VIDEO_FILENAME
        render_comparison(frames, before.result(), after, output_directory / IMAGE_FILENAME, video_path)
        counts = count_detections(frames, before.result(), after, second_run.result())
        steps[2].text, steps[3].text = describe_success(counts, video_path), replication
        first.show_guide(Guide(steps=steps, current=4))
        # Last, because the general network lowers the frame rate.
        _add_road_users(first, frames[_ROAD_USERS_FRAME_INDEX], output_directory / ROAD_USERS_FILENAME)
        first.show_guide(Guide(steps=steps, current=5))
        yield counts


def describe_success(counts: Sequence[ClassCounts], video_path: Path) -> str:
    """Raises RtiodError if either vehicle still misses a taught sign."""
    taught = [each for each in counts if each.name in NEW_SIGNS]
    for each in taught:
        if (detected_count := min(each.after, each.second_vehicle)) < _MIN_RECALL * each.in_view:
            raise RtiodError(
                f"the demo failed: {each.name!r} was found in {detected_count} of {each.in_view} frames after "
                f"learning; {video_path} shows them, and `rtiod doctor` checks the installation"
            )
    in_view, before, after, _ = map(sum, zip(*(each[1:] for each in taught), strict=True))
    return f"{after} of {in_view} times on this road, against {before} before."


def _add_road_users(vehicle: Vehicle, frame: LabelledImage, image_path: Path) -> None:
    """Add ROAD_USERS from the catalogue, and write the annotated `frame` to `image_path`."""
    (detections,) = _detect_frames(add_classes(vehicle.directory, ROAD_USERS), [frame])
    write_image(image_path, annotate_frame(frame.read(), detections))
    names = ", ".join(sorted(set(detections.names)))
    console.print(f"After `rtiod classes add {' '.join(ROAD_USERS)}`, with no example, {image_path} shows: {names}.")


def _start_vehicles(cleanup: ExitStack, root: Path, port: int, minutes: float | None) -> tuple[Vehicle, Vehicle]:
    """Serve `root`/van-1 and a copy of it, joined by an in-process broker, until `cleanup` closes."""
    shutil.copytree(root / "van-1", root / "van-2")
    fleet_key, fleet_option = secrets.token_hex(32), f"--fleet={cleanup.enter_context(run_broker())}"
    first_options = [fleet_option, f"--port={port}", *([f"--update-minutes={minutes}"] if minutes else [])]
    second_options = [fleet_option, "--port=0", "--stride=20"]  # leaves the CPU to the first vehicle
    return (
        cleanup.enter_context(run_vehicle(root / "drive.mp4", root / "van-1", fleet_key, first_options)),
        cleanup.enter_context(run_vehicle(root / "drive.mp4", root / "van-2", fleet_key, second_options)),
    )


def _write_drive(video_path: Path) -> list[LabelledImage]:
    route = list(generate_route_frames())
    frames = [add_road_users(frame, index / len(route)) for index, frame in enumerate(route)]
    with VideoWriter(video_path, FPS) as writer:
        for frame in frames:
            writer.write(frame.read())
    return frames


def _detect_frames(version: Version, frames: Sequence[LabelledImage]) -> list[Detections]:
    detector = VersionDetector(version.directory_path, version=version, threads=1, backend="cpu")
    return [detector(frame.read()) for frame in frames]


def _claim_outputs(output_directory: Path) -> Path:
    """Refuse to overwrite files that are not the demo's, and return the path of the label file."""
    guard, labels_path, signs_path = OutputGuard(), output_directory / "signs.json", output_directory / "signs"
    guard.claim_directory(output_directory)
    guard.claim_directory(signs_path)
    guard.claim(labels_path, _DEMO_LABELS)
    guard.claim(output_directory / IMAGE_FILENAME, IMAGE_FILE)
    guard.claim(output_directory / ROAD_USERS_FILENAME, IMAGE_FILE)
    guard.claim(output_directory / VIDEO_FILENAME, VIDEO_FILE)
    if not labels_path.exists() and any(signs_path.glob("*")):
        raise RtiodError(f"{signs_path} holds files that are not the demo's; give --out another directory")
    for image_path in signs_path.glob("*.jpg"):
        guard.claim(image_path, IMAGE_FILE)
    return labels_path


def _open_browser(url: str) -> None:
    # Without a display, `webbrowser` would start a text browser in the demo's terminal.
    if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        webbrowser.open(url)


def _build_guide_steps(frames: Sequence[LabelledImage]) -> list[GuideStep]:
    def encode_thumbnail(name: str) -> str:
        views = ((frame, box) for frame in frames for box in frame.xyxy[frame.labels == ROUTE.index(name)])
        frame, box = max(views, key=lambda view: view[1][3] - view[1][1])
        return encode_data_url(create_thumbnail(frame.read(), box))

    thumbnails = [encode_thumbnail(name) for name in NEW_SIGNS]
    return [
        GuideStep(title="Two signs are missed", text="The model has no names for them.", pictures=thumbnails),
        GuideStep(title="Teaching them", text=f"From {_TRAINING_FRAME_COUNT} frames of other roads, as it streams."),
        GuideStep(title="Now they are found", text="Counting them on this road…"),
        GuideStep(title="A second vehicle has them", text="It is taught nothing itself."),
        GuideStep(title="Cars and people", text="They come from the catalogue, with no example."),
        GuideStep(
            title="Your turn",
            text="Click this sign as it passes, or in the tray below, and name it.",
            pictures=[encode_thumbnail(_USER_TAUGHT_SIGN)],
            completed_by="teach",
            completed_text="It is learned, and on its way to van-2.",
        ),
    ]
