"""The tracker beside Roboflow's trackers (`pip install trackers`), on the same detections.

python benchmarks/tracking.py mot DIR [--stride 1] [--sequences 05 10 13]
    HOTA, IDF1 and identity switches on MOT17 sequences, with their public detections.
python benchmarks/tracking.py drives [--model DIR] [--drives 8] [--first-seed 0] [--shake 0]
    The fraction of signs that give exactly one event of the right class, on synthetic drives.

The tracker was tuned on MOT17-05 and on drives from seed 100.
"""

import argparse
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from configparser import ConfigParser
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import trackers
from trackers.eval import evaluate_mot_sequence

from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.tracking.tracker import Tracker
from rtiod_runtime.utils.images import read_image

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from drives import WindingDrive, build_results, collect_ended_events, count_outcomes

TrackFunction = Callable[[FrameResult], Detections]
_LOOSE = {"lost_track_buffer": 120, "minimum_consecutive_frames": 1, "high_conf_det_threshold": 0.5}
_WIDE = {**_LOOSE, "minimum_iou_threshold": 0.05, "iou": trackers.BIoU(buffer_ratio=1.0)}
_BASELINES = {
    "ByteTrack": trackers.ByteTrackTracker,
    "ByteTrack, loosened": partial(trackers.ByteTrackTracker, **_WIDE, track_activation_threshold=0.5),
    "OC-SORT": trackers.OCSORTTracker,
    "BoT-SORT": trackers.BoTSORTTracker,
}


def track_with_rtiod(tracker: Tracker, result: FrameResult) -> Detections:
    return tracker.update(result.detections, result.candidates, result.frame.pixels, result.frame.elapsed).detections


def track_with_baseline(tracker: Any, result: FrameResult) -> Detections:
    """Return the boxes that the baseline assigns to a track, including those below the threshold."""
    candidates = result.candidates[result.candidates.scores >= 0.1]
    boxes = candidates.to_supervision()
    boxes.data["row"] = np.arange(len(candidates))
    pixels = result.frame.pixels if isinstance(tracker, trackers.BoTSORTTracker) else None
    tracked, ids = tracker.update(boxes, pixels), np.full(len(candidates), -1)
    if len(tracked):
        ids[tracked.data["row"]] = tracked.tracker_id
    return replace(candidates, track_ids=ids)[ids >= 0]


def run_trackers(results: Iterable[FrameResult], fps: float, seconds: Counter[str]) -> dict[str, list[FrameResult]]:
    """Return each tracker's results, with blank frames. Adds each tracker's CPU time to `seconds`."""
    functions: dict[str, TrackFunction] = {"rtiod": partial(track_with_rtiod, Tracker())}
    functions |= {name: partial(track_with_baseline, create(frame_rate=fps)) for name, create in _BASELINES.items()}
    tracked = defaultdict(list)
    for result in results:
        blank_frame = replace(result.frame, pixels=np.broadcast_to(np.uint8(0), result.frame.pixels.shape))
        for name, track in functions.items():
            start_time = time.process_time()
            detections = track(result)
            seconds[name] += time.process_time() - start_time
            tracked[name].append(replace(result, frame=blank_frame, detections=detections))
    return tracked


def read_mot_results(sequence: Path, fps: float, stride: int) -> Iterator[FrameResult]:
    rows = np.loadtxt(sequence / "det/det.txt", delimiter=",")
    rows = rows[np.argsort(-rows[:, 6], kind="stable")]
    for index, path in enumerate(sorted(sequence.glob("img1/*.jpg"))[::stride]):
        boxes = rows[rows[:, 0] == int(path.stem)]
        xyxy = np.hstack((boxes[:, 2:4], boxes[:, 2:4] + boxes[:, 4:6]))
        candidates = Detections(xyxy, boxes[:, 6], np.zeros(len(boxes), int), ("person",), 1)
        frame = Frame(0, str(path), index, read_image(path), elapsed=index / fps)
        yield FrameResult(frame, candidates[candidates.scores >= 0.5], candidates)


def score_mot(sequence: Path, results: list[FrameResult], stride: int) -> str:
    truth = np.loadtxt(sequence / "gt/gt.txt", delimiter=",")
    truth = truth[(truth[:, 0] - 1) % stride == 0]
    truth[:, 0] = (truth[:, 0] - 1) // stride + 1
    rows = [
        (result.frame.index + 1, track_id, *box[:2], *(box[2:] - box[:2]), 1, -1, -1, -1)
        for result in results
        for track_id, box in zip(result.detections.track_ids, result.detections.xyxy, strict=True)
    ]
    with TemporaryDirectory() as directory:
        paths = Path(directory, "truth.txt"), Path(directory, "tracks.txt")
        for path, table in zip(paths, (truth, rows), strict=True):
            np.savetxt(path, table, "%g", ",")
        scores = evaluate_mot_sequence(*paths, metrics=["CLEAR", "HOTA", "Identity"])
    return (
        f"HOTA {100 * scores.HOTA.HOTA:.1f}, IDF1 {100 * scores.Identity.IDF1:.1f}, "
        f"MOTA {100 * scores.CLEAR.MOTA:.1f}, {scores.CLEAR.IDSW} identity switches"
    )


def benchmark_mot(arguments: argparse.Namespace) -> None:
    for number in arguments.sequences:
        sequence, seconds = arguments.directory / f"MOT17-{number}-FRCNN", Counter[str]()
        (info := ConfigParser()).read(sequence / "seqinfo.ini")
        fps = info.getfloat("Sequence", "frameRate") / arguments.stride
        print(f"MOT17-{number} at {fps:.1f} frames a second")
        for name, results in run_trackers(read_mot_results(sequence, fps, arguments.stride), fps, seconds).items():
            milliseconds = 1000 * seconds[name] / len(results)
            print(f"  {name}: {score_mot(sequence, results, arguments.stride)}; {milliseconds:.2f} ms a frame")


def benchmark_drives(arguments: argparse.Namespace) -> None:
    detector, seconds, frame_count = VersionDetector(arguments.model), Counter[str](), 0
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for drive in map(WindingDrive, range(arguments.first_seed, arguments.first_seed + arguments.drives)):
        frame_count += drive.frames
        for name, results in run_trackers(build_results(drive, detector, arguments.shake), drive.fps, seconds).items():
            confident = (replace(each, detections=detector.apply_thresholds(each.detections)) for each in results)
            counts[name] += count_outcomes(drive, collect_ended_events(confident), arguments.shake)
    print(f"{counts['rtiod']['objects']} signs in {frame_count} frames")
    for name, count in counts.items():
        errors = ", ".join(f"{count[kind]} {kind}" for kind in ("repeated", "missed", "wrong class", "no sign"))
        milliseconds = 1000 * seconds[name] / frame_count
        print(f"{name}: {count['right'] / count['objects']:.1%} right; {errors}; {milliseconds:.2f} ms a frame")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    mot, drives = commands.add_parser("mot"), commands.add_parser("drives")
    mot.set_defaults(run=benchmark_mot)
    mot.add_argument("directory", type=Path)
    mot.add_argument("--stride", type=int, default=1)
    mot.add_argument("--sequences", nargs="+", default=["05", "10", "13"])
    drives.set_defaults(run=benchmark_drives)
    drives.add_argument("--model", type=Path)
    drives.add_argument("--drives", type=int, default=8)
    drives.add_argument("--first-seed", type=int, default=0)
    drives.add_argument("--shake", type=float, default=0, help="standard deviation of each frame's shift, in pixels")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
