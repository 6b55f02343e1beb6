"""Image files, and sequences of images and videos."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from threading import Event

import numpy as np

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.sources import Capture, Source
from rtiod_runtime.sources.metadata import RecordingMetadata, get_camera_label, read_photo_metadata
from rtiod_runtime.sources.videos import VideoFile
from rtiod_runtime.utils.images import (
    IMAGE_SUFFIXES,
    PHOTO_SUFFIXES,
    VIDEO_SUFFIXES,
    read_image,
    sort_naturally,
    walk_directory,
)
from rtiod_runtime.utils.progress import print_message

_MAX_NAMES_IN_NOTE = 3


@dataclass
class FileSequence:
    """Images and videos, read in order as one source."""

    name: str
    paths: list[Path]
    fps: float = 10.0  # of the images
    live: bool = False
    errors: dict[Path, RtiodError] = field(default_factory=dict)  # deferred, so that the other files are processed
    decoder_count: int = 1  # threads that decode ahead, since a large photo decodes slower than it is detected

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        """Shared by all passes, since a looped photo makes one pass per frame."""
        return ThreadPoolExecutor(self.decoder_count)

    def read_captures(self, stop: Event) -> Iterator[Capture]:
        photos = (self._pool.submit(_read_photo, path) for path in self.paths if not _is_video(path))
        prefetched = deque(islice(photos, self.decoder_count - 1))
        follows_error = False
        for path in self.paths:
            try:
                if _is_video(path):
                    video = VideoFile.from_path(path)
                    video.metadata = replace(video.metadata, follows_unreadable_file=follows_error)
                    for index, capture in enumerate(video.read_captures(stop)):
                        yield capture._replace(clip_index=index)
                else:
                    prefetched.extend(islice(photos, 1))
                    yield prefetched.popleft().result()
                follows_error = False
            except RtiodError as error:
                self.errors[path], follows_error = error, True


def open_file_source(path: Path) -> VideoFile | FileSequence:
    """Open a video, an image, or a directory of either."""
    if path.is_file() and path.suffix.lower() not in PHOTO_SUFFIXES:
        return VideoFile.from_path(path)
    return FileSequence(str(path), _list_files(path, PHOTO_SUFFIXES | VIDEO_SUFFIXES))


def open_image_files(paths: Sequence[Path]) -> FileSequence:
    """Open image files, and every image under directories, as one source. Videos are refused."""
    if video := next((path for path in paths if _is_video(path) and path.is_file()), None):
        raise RtiodError(f"{video} is a video, and detect takes images; run `rtiod serve {video}`")
    return FileSequence(str(paths[0]), [file for path in paths for file in _list_files(path, PHOTO_SUFFIXES)])


def join_file_sources(sources: Sequence[Source]) -> list[Source]:
    """Merge the single-file sources of each camera (see `get_camera_label`) into one sequence, in the given order."""
    groups: dict[str | int, list[Source]] = {}
    for index, source in enumerate(sources):
        path = Path(source.name)
        is_file = not source.live and path.suffix.lower() in PHOTO_SUFFIXES | VIDEO_SUFFIXES and path.is_file()
        groups.setdefault(get_camera_label(path) if is_file else index, []).append(source)
    return [
        FileSequence(group[0].name, list_input_paths(group), group[0].fps) if len(group) > 1 else group[0]
        for group in groups.values()
    ]


def list_input_paths(sources: Sequence[Source]) -> list[Path]:
    """Return every file that the sources read."""
    return [
        path
        for source in sources
        if not source.live
        for path in (source.paths if isinstance(source, FileSequence) else [Path(source.name)])
    ]


def read_file_metadata(path: Path) -> RecordingMetadata:
    """Return a photo's or video's tags; empty for an unreadable file, which its source reports."""
    if path.suffix.lower() in PHOTO_SUFFIXES:
        return read_photo_metadata(path)
    try:
        return VideoFile.from_path(path).metadata
    except RtiodError:
        return RecordingMetadata()


def raise_for_bad_files(sources: Sequence[Source], video_errors: Sequence[RtiodError] = ()) -> None:
    """Print the deferred error of each unreadable file, then `video_errors`, but raise the last one."""
    errors = [error for source in sources if isinstance(source, FileSequence) for error in source.errors.values()]
    errors += video_errors
    for error in errors[:-1]:
        print_message(f"Error: {error}")
    if errors:
        raise errors[-1]


def sample_frames(path: Path, max_count: int) -> list[np.ndarray]:
    """Return at most `max_count` BGR frames, evenly spaced over a video or a directory."""
    source = open_file_source(path)
    if isinstance(source, VideoFile):
        return source.sample_frames(max_count)
    indices = np.unique(np.linspace(0, len(source.paths) - 1, max_count).round().astype(int))
    frames = []
    for file in (source.paths[index] for index in indices):
        if _is_video(file):
            frames += VideoFile.from_path(file).sample_frames(max_count // len(indices))
        else:
            frames.append(read_image(file))
    return frames


def _read_photo(path: Path) -> Capture:
    return Capture(str(path), read_image(path), metadata=read_photo_metadata(path))


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _list_files(path: Path, suffixes: frozenset[str]) -> list[Path]:
    """Return the file itself, or a directory's files in natural order. Prints a note on skipped files."""
    if not path.exists():
        raise RtiodError(f"{path} does not exist; check the path")
    if not path.is_dir():
        return [path]
    all_files, skipped = walk_directory(path)
    skipped = [file for file in skipped if not file.name.startswith(("._", ".DS_Store"))]  # macOS metadata
    files: list[Path] = []
    for file in all_files:
        (files if file.suffix.lower() in suffixes and not file.is_fifo() else skipped).append(file)
    skips_videos = any(map(_is_video, skipped)) and not suffixes & VIDEO_SUFFIXES
    remedy = "`rtiod serve` reads its videos" if skips_videos else f"expected {' '.join(sorted(IMAGE_SUFFIXES))}"
    if not files:
        raise RtiodError(f"{path} holds no images; {remedy}")
    if skipped:
        names = ", ".join(str(file.relative_to(path)) for file in sort_naturally(skipped)[:_MAX_NAMES_IN_NOTE])
        if len(skipped) > _MAX_NAMES_IN_NOTE:
            names += f" and {len(skipped) - _MAX_NAMES_IN_NOTE} more"
        note = f"{path}: skipped as hidden, unreadable or of another type: {names}."
        print_message(f"{note} {remedy}." if skips_videos else note)
    return sort_naturally(files)
