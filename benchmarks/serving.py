"""The frame rate of `rtiod serve`, against the limit that detection plus decoding set on the same cores.

python benchmarks/serving.py VIDEO [--height 720] [--rounds 3]

It needs ffmpeg, which resizes the video.
"""

import argparse
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import numpy as np
import psutil

from rtiod import Detector
from rtiod_runtime.sources.videos import VideoFile
from rtiod_runtime.utils.cpu import MAX_WORKERS, count_usable_cores, split_cores
from timing import RTIOD

MAX_FRAMES, WARM_UP_FRAMES = 200, 20


def read_clocks(process: psutil.Process) -> np.ndarray:
    """Return wall-clock seconds, and the CPU seconds of `process`."""
    return np.array((time.perf_counter(), sum(process.cpu_times()[:2])))


def measure_detection(detector: Detector, frames: list[np.ndarray], worker_count: int) -> np.ndarray:
    with ThreadPoolExecutor(worker_count) as pool:
        list(pool.map(detector, frames[:WARM_UP_FRAMES]))
        start = read_clocks(psutil.Process())
        list(pool.map(detector, frames))
        return read_clocks(psutil.Process()) - start


def measure_decoding(video: VideoFile) -> np.ndarray:
    """The wall-clock time is that of a decoder that loads all cores evenly."""
    start = time.process_time()
    sum(1 for _ in video.read_captures(Event()))
    return (time.process_time() - start) / np.array((count_usable_cores(), 1))


def measure_serve(model: Path, video: Path, frame_count: int) -> np.ndarray:
    command = [*RTIOD, "serve", video, "--loop", "--backend", "cpu", "--model", model]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            list(islice(process.stdout, WARM_UP_FRAMES))
            start = read_clocks(process)
            if len(list(islice(process.stdout, frame_count))) < frame_count:
                raise RuntimeError(f"serve exited early; run it for the cause: {command}")
            return read_clocks(process) - start
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", type=Path)
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        model, path = Path(directory, "model"), Path(directory, "video.mp4")
        encoding = ["-an", "-vf", f"scale=-2:{arguments.height}", "-frames:v", str(MAX_FRAMES), "-preset", "veryfast"]
        subprocess.run(["ffmpeg", "-v", "error", "-i", arguments.video, *encoding, path], check=True)
        subprocess.run([*RTIOD, "init", "--model", model], check=True)
        video, (worker_count, thread_count) = VideoFile.from_path(path), split_cores(MAX_WORKERS)
        frames = [capture.pixels for capture in video.read_captures(Event())]
        detector = Detector(model, threads=thread_count, backend="cpu")
        rounds = [
            (
                measure_detection(detector, frames, worker_count),
                measure_decoding(video),
                measure_serve(model, path, len(frames)),
            )
            for _ in range(arguments.rounds)
        ]
    milliseconds = 1000 * np.median(rounds, axis=0).T / len(frames)
    for clock, (detection, decoding, served) in zip(("wall clock", "CPU time"), milliseconds, strict=True):
        stages = f"detection {detection:.2f} ms, decoding {decoding:.2f} ms, serve {served:.2f} ms a frame"
        print(f"{clock}: {stages}; {(detection + decoding) / served:.1%} of the limit")


if __name__ == "__main__":
    main()
