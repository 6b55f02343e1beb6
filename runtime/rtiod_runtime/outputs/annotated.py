"""`--video` and `--save`: frames with their detections drawn on them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, count
from pathlib import Path

import numpy as np

from rtiod_runtime.outputs.blur import NO_BLUR, ImageBlur
from rtiod_runtime.outputs.result import FrameResult, Output
from rtiod_runtime.outputs.rotation import SEGMENTS_PER_LIMIT, delete_oldest_segments, find_numbered_files
from rtiod_runtime.sources import Source
from rtiod_runtime.utils.drawing import annotate_frame
from rtiod_runtime.utils.files import attach_path_to_errors, read_head
from rtiod_runtime.utils.images import encode_image
from rtiod_runtime.utils.output_paths import VIDEO_FILE, OutputGuard
from rtiod_runtime.utils.progress import print_message
from rtiod_runtime.utils.video_writer import VideoWriter

# Metadata by which a later run distinguishes its own files from the user's.
_COMMENT = "Annotated by rtiod"
_FILE_SOURCE_COMMENT = f"{_COMMENT} from a file"
_JPEG_COMMENT_SEGMENT = b"\xff\xfe\x00\x14" + _COMMENT.encode()
_JFIF_HEADER_BYTES = 20


@contextmanager
def open_video_output(
    path: Path, sources: Sequence[Source], guard: OutputGuard, max_bytes: int | None = None, blur: ImageBlur = NO_BLUR
) -> Iterator[Output]:
    """Write one video for each source: `path`, or with several sources `STEM-1.mp4`, `STEM-2.mp4` and so on."""
    with ExitStack() as cleanup:
        videos = []
        for number, source in enumerate(sources, 1):
            video_path = path.parent / f"{path.stem}-{number}{path.suffix}" if len(sources) > 1 else path
            guard.claim(video_path, VIDEO_FILE)
            videos.append(cleanup.enter_context(closing(_SegmentedVideo(video_path, source, guard, max_bytes))))
        yield lambda result: videos[result.frame.source].write(_annotate_result(result, blur), result.frame.playback)


class _SegmentedVideo:
    """Continues in `STEM.2.mp4`, `STEM.3.mp4` and so on after a restart or a full segment."""

    def __init__(self, path: Path, source: Source, guard: OutputGuard, max_bytes: int | None) -> None:
        self._path, self._source, self._guard, self._max_bytes = path, source, guard, max_bytes
        self._writer: VideoWriter | None = None
        self._start_seconds = 0.0

    def write(self, pixels: np.ndarray, seconds: float) -> None:
        if self._writer is None:
            self._writer = self._open_segment(may_replace=not self._source.live)
        elif self._max_bytes and self._writer.encoded_bytes >= self._max_bytes // SEGMENTS_PER_LIMIT:
            self._writer.close()
            self._writer, self._start_seconds = self._open_segment(may_replace=False), seconds
        self._writer.write(pixels, seconds - self._start_seconds)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _open_segment(self, may_replace: bool) -> VideoWriter:
        path = self._path
        existing = ({1: path} if path.is_file() else {}) | find_numbered_files(path)
        if self._max_bytes:
            own_paths = (file for file in existing.values() if _has_comment(file) and not self._guard.is_input(file))
            delete_oldest_segments(self._max_bytes, own_paths)
        is_replaceable = not path.is_file() or not path.stat().st_size or _has_comment(path, _FILE_SOURCE_COMMENT)
        if existing and not (may_replace and is_replaceable):
            path = path.with_stem(f"{path.stem}.{max(existing) + 1}")
            if may_replace:
                print_message(f"{self._path} may be the only copy of a recording, so it is kept; writing {path.name}.")
        return VideoWriter(path, self._source.fps, _COMMENT if self._source.live else _FILE_SOURCE_COMMENT)


class AnnotatedImageWriter:
    """Writes a JPEG for each image into `directory`. A name that another image or a user's file has is numbered."""

    def __init__(self, directory: Path, images: Sequence[Path], guard: OutputGuard, blur: ImageBlur = NO_BLUR) -> None:
        guard.claim_directory(directory)
        self._blur = blur
        self._paths: dict[str, Path] = {}
        candidates: dict[str, Iterator[Path]] = {}
        used_names: set[str] = set()
        user_files = []
        for image in dict.fromkeys(images):
            default_path = directory / f"{image.stem}.jpg"
            guard.reject_input(default_path)
            for path in candidates.setdefault(default_path.name.casefold(), _generate_numbered_paths(default_path)):
                if path.name.casefold() in used_names:
                    continue
                if _is_replaceable_image(path) and not guard.is_input(path):
                    break
                user_files.append(path)
            used_names.add(path.name.casefold())
            self._paths[str(image)] = path
        if user_files:
            more = f" and {len(user_files) - 1} more" if len(user_files) > 1 else ""
            print_message(f"Kept {user_files[0]}{more}, which --save did not write; the new images are numbered.")

    def write(self, result: FrameResult) -> None:
        path = self._paths[result.frame.name]
        jpeg = encode_image(_annotate_result(result, self._blur))
        path.parent.mkdir(parents=True, exist_ok=True)
        with attach_path_to_errors(path):
            path.write_bytes(jpeg[:_JFIF_HEADER_BYTES] + _JPEG_COMMENT_SEGMENT + jpeg[_JFIF_HEADER_BYTES:])


def _annotate_result(result: FrameResult, blur: ImageBlur) -> np.ndarray:
    return annotate_frame(blur(result.frame.pixels), result.detections)


def _generate_numbered_paths(path: Path) -> Iterator[Path]:
    return chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2)))


def _is_replaceable_image(path: Path) -> bool:
    return not path.is_symlink() and (not path.exists() or _has_comment(path))


def _has_comment(path: Path, comment: str = _COMMENT) -> bool:
    return path.is_file() and comment.encode() in read_head(path)
