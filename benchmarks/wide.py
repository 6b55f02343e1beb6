"""Every interface, on small and large inputs, with wall time and peak memory.

python benchmarks/wide.py DATA [CASE ...] [--scale 0.02]

The inputs are GTSDB's frames and the highway video, resized or repeated. It needs ffmpeg.
"""

import argparse
import json
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import cv2
import httpx

from rtiod import Detector
from rtiod_runtime.utils.images import list_images, read_image, write_image
from timing import time_command

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import parse_json_lines, start_serve

SIZES = {"480p": (854, 480), "720p": (1280, 720), "4K": (3840, 2160)}
BOXES_PER_IMAGE = 10


def report_command(title: str, *arguments: object) -> None:
    print(f"{title:52}{time_command(*arguments, output=subprocess.DEVNULL)}", flush=True)


def measure_latency(call: Callable[[], object]) -> str:
    return f"{1000 * median(timeit.repeat(call, number=1, repeat=15)):.1f} ms"


def link_images(directory: Path, images: list[Path], count: int) -> list[Path]:
    directory.mkdir()
    links = [directory / f"{number:05d}.jpg" for number in range(count)]
    for link, image in zip(links, cycle(images)):
        link.symlink_to(image.absolute())
    return links


def write_repeated_labels(data: Path, path: Path, box_count: int, class_count: int) -> Path:
    """Label each frame's sign repeatedly, under MTSD's names. The labels serve only for timing."""
    coco = json.loads((data / "gtsdb/train43.json").read_text())
    files = {image["id"]: data / "gtsdb/images" / Path(image["file_name"]).name for image in coco["images"]}
    signs = list(islice(cycle(coco["annotations"]), box_count // BOXES_PER_IMAGE))
    links = link_images(path.with_suffix(""), [files[sign["image_id"]] for sign in signs], len(signs))
    names = [category["name"] for category in coco["categories"]] + (data / "mtsd-classes.txt").read_text().split()
    names = [*names, *(f"other {number}" for number in range(class_count))][:class_count]
    images, cycled_names = [], cycle(names)
    for link, sign in zip(links, signs, strict=True):
        x, y, width, height = sign["bbox"]
        boxes = [
            {"class": name, "box": [x, y, x + width, y + height]} for name in islice(cycled_names, BOXES_PER_IMAGE)
        ]
        images.append({"file": str(link), "boxes": boxes})
    path.write_text(json.dumps({"classes": names, "images": images}))
    return path


def benchmark_commands(_data: Path, model: Path, _scale: float) -> None:
    report_command("--help", "--help")
    report_command("doctor", "doctor")
    report_command("init", "init", "--model", model.with_name("new"))
    report_command("history", "history", "--model", model)
    report_command("classes add", "classes", "add", "car", "--model", model)
    report_command("fleet changes", "fleet", "changes", "--model", model)
    report_command("rollback", "rollback", "--model", model, "--to", 1)


def benchmark_images(data: Path, model: Path, scale: float) -> None:
    frames, detector = list_images(data / "gtsdb/images"), Detector(model)
    for count in (1, max(2, round(5000 * scale))):
        link_images(directory := model.with_name(f"frames-{count}"), frames, count)
        report_command(f"detect, {count} of 1360×800", "detect", directory, "--model", model)
    with start_serve(model.parent, "--model", model, "--port", 0) as server, httpx.Client(trust_env=False) as client:
        url = f"{server.wait_for_url()}detect"
        for name, size in SIZES.items():
            write_image(photo := model.with_name(f"{name}.jpg"), pixels := cv2.resize(read_image(frames[0]), size))
            links = link_images(model.with_name(name), [photo], max(1, round(200 * scale)))
            report_command(f"detect, {len(links)} of {name}", "detect", model.with_name(name), "--model", model)
            calls = {
                "Python, an array": partial(detector, pixels),
                "a file": partial(detector, photo),
                "HTTP": lambda photo=photo: client.post(url, content=photo.read_bytes()).raise_for_status(),
            }
            print(f"  {'; '.join(f'{title} {measure_latency(call)}' for title, call in calls.items())}")


def benchmark_streams(data: Path, model: Path, scale: float) -> None:
    def report_serve(title: str, *arguments: object) -> None:
        report_command(title, "serve", *arguments, "--model", model, "--out", output := model.with_name("frames.jsonl"))
        times = [record["time"] for record in parse_json_lines(output.read_text())]
        print(f"  {(len(times) - 1) / (max(times) - min(times)):.1f} frames a second")

    for name, (width, height) in SIZES.items():
        video, frame_count = model.with_name(f"{name}.mp4"), max(40, round(220 * scale))
        encoding = ["-an", "-vf", f"scale={width}:{height},setpts=N/30/TB", "-r", "30", "-preset", "veryfast"]
        command = ["ffmpeg", "-v", "error", "-i", data / "video/highway.mp4", *encoding]
        subprocess.run([*command, "-frames:v", str(frame_count), video], check=True)
        report_serve(f"serve, {name} video", video)
    for count in (1, 4):
        report_serve(
            f"serve, {count} of 720p paced at 30 a second", *[model.with_name("720p.mp4")] * count, "--realtime"
        )


def benchmark_labels(data: Path, model: Path, scale: float) -> None:
    large_count = max(500, round(50_000 * scale))
    for box_count, class_count in ((50, 5), (large_count, 5), (large_count, max(20, round(480 * scale)))):
        title = f"{box_count} boxes of {class_count} classes"
        path = write_repeated_labels(data, model.with_name(f"{box_count}-{class_count}.json"), box_count, class_count)
        report_command(f"check, {title}", "check", path, "--model", model, "--sheet", model.with_name("sheet.jpg"))
        if class_count == 5:
            report_command(f"eval, {title}", "eval", "--data", path, "--model", model)
        report_command(f"learn, {title}", "learn", "--new-classes", path, "--model", model, "--mode", "instant")
        time_command("rollback", "--model", model, "--to", 1, output=subprocess.DEVNULL)


def main() -> None:
    functions = (benchmark_commands, benchmark_images, benchmark_streams, benchmark_labels)
    cases = {function.__name__.removeprefix("benchmark_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(cases)}; by default all")
    parser.add_argument(
        "--scale", type=float, default=1, help="multiplies the numbers of images, frames, boxes and classes"
    )
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        time_command("init", "--model", model := Path(directory, "model"), output=subprocess.DEVNULL)
        report_command(
            "the first detect, which exports",
            "detect",
            list_images(arguments.data / "gtsdb/images")[0],
            "--model",
            model,
        )
        for name in arguments.cases or cases:
            cases[name](arguments.data, model, arguments.scale)


if __name__ == "__main__":
    main()
