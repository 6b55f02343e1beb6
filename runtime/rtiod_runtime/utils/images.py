"""Image files. In memory an image is a uint8 array [height, width, 3] in OpenCV's BGR order."""

import io
import os
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np
from natsort import natsort_keygen
from PIL import ExifTags, Image, ImageOps

from rtiod_runtime.errors import RtiodError

IMAGE_SUFFIXES = frozenset({".bmp", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
# Includes formats that may be undecodable, so that each such file is reported instead of skipped.
PHOTO_SUFFIXES = IMAGE_SUFFIXES | {".avif", ".heic", ".heif", ".jp2"}
VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpeg"}
    | {".mpg", ".mts", ".ts", ".webm", ".wmv"}
)
MAX_PIXELS = 120_000_000
MAX_IMAGE_BYTES = 1 << 30
# JPEG decodes several times faster at these fractions of its size.
REDUCTIONS = {
    1: cv2.IMREAD_COLOR,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    8: cv2.IMREAD_REDUCED_COLOR_8,
}
_TO_BGR = {  # by channel order and channel count
    "bgr": {1: cv2.COLOR_GRAY2BGR, 4: cv2.COLOR_BGRA2BGR},
    "rgb": {1: cv2.COLOR_GRAY2BGR, 3: cv2.COLOR_RGB2BGR, 4: cv2.COLOR_RGBA2BGR},
}
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap width and height
_natural_sort_key = lru_cache(maxsize=1 << 16)(natsort_keygen())  # a directory's name recurs for each of its files

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS applies instead

ChannelOrder = Literal["bgr", "rgb"]
ImageLike = np.ndarray | str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image


class ImageTooLargeError(RtiodError):
    pass


class _Header(NamedTuple):
    size: tuple[int, int]  # width and height as displayed
    needs_pillow: bool  # OpenCV lacks its format, or ignores its orientation


def to_bgr_array(image: ImageLike, channel_order: ChannelOrder = "bgr") -> np.ndarray:
    """Convert a path, encoded bytes, a Pillow image or a uint8 array to uint8 BGR [H, W, 3].

    An array is grey, or has `channel_order` and optionally an alpha channel, which is ignored.
    """
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image))
    if isinstance(image, bytes | bytearray | memoryview):
        return decode_image_bytes(bytes(image), "the image", MAX_PIXELS)
    if isinstance(image, Image.Image):
        image, channel_order = _convert_pillow_image(image), "bgr"
    if not isinstance(image, np.ndarray):
        accepted = "a path, a file's bytes, a Pillow image or a uint8 BGR array"
        raise RtiodError(f"cannot detect in a {type(image).__name__}; pass {accepted}")
    if image.dtype != np.uint8 or not image.size or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise RtiodError(f"the image is {image.dtype} {image.shape}; pass uint8 [height, width, 3] in BGR order")
    conversion = _TO_BGR[channel_order].get(np.atleast_3d(image).shape[2])
    return image if conversion is None else cv2.cvtColor(image, conversion)


def _convert_pillow_image(image: Image.Image) -> np.ndarray:
    """Return uint8 BGR [H, W, 3] with the EXIF orientation applied."""
    try:
        image = ImageOps.exif_transpose(image) or image
        if image.mode.startswith("I;16"):  # Pillow's own conversion would clip it to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.ascontiguousarray(np.asarray(image.convert("RGB"))[..., ::-1])
    except (OSError, ValueError) as error:
        raise RtiodError(f"the Pillow image cannot be read ({error}); open a complete file") from None


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the width and height as displayed, reading only the header."""
    return _read_header(path, str(path), MAX_PIXELS).size


def read_image(path: Path, reduction: int = 1) -> np.ndarray:
    """Return upright uint8 BGR [H, W, 3] at 1/`reduction` of the size, whatever the file's depth and channels."""
    header = _read_header(path, str(path), MAX_PIXELS)
    return _decode_image(np.fromfile(path, np.uint8), header, str(path), reduction)


def decode_image_bytes(content: bytes, name: str, max_pixels: int) -> np.ndarray:
    header = _read_header(io.BytesIO(content), name, max_pixels)
    return _decode_image(np.frombuffer(content, np.uint8), header, name, 1)


def _read_header(file: Path | io.BytesIO, name: str, max_pixels: int) -> _Header:
    too_large = ImageTooLargeError(f"{name} has over {max_pixels:,} pixels; scale it down")
    try:
        if isinstance(file, Path) and file.stat().st_size > MAX_IMAGE_BYTES:
            raise ImageTooLargeError(f"{name} is over {MAX_IMAGE_BYTES >> 20} MB; save it as JPEG or PNG")
        with Image.open(file) as image:
            width, height = image.size
            # The base class reads the header only; PNG's override decodes every pixel.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError:
        raise RtiodError(f"{name} does not exist; check the path") from None
    except (OSError, ValueError, SyntaxError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or "not a known image format"
        raise RtiodError(f"{name} cannot be read ({cause}); save it as JPEG or PNG, or remove it") from None
    if width * height > max_pixels:
        raise too_large
    # Pillow reports a TIFF's size as displayed already.
    is_transposed = orientation in _TRANSPOSING_ORIENTATIONS and image.format != "TIFF"
    needs_pillow = image.format == "AVIF" or (image.format in ("WEBP", "TIFF") and orientation not in (None, 1))
    return _Header((height, width) if is_transposed else (width, height), needs_pillow)


def _decode_image(content: np.ndarray, header: _Header, name: str, reduction: int) -> np.ndarray:
    with suppress(cv2.error, OSError, SyntaxError, RuntimeError, RtiodError):
        if header.needs_pillow:
            with Image.open(io.BytesIO(content.data)) as photo:
                width, height = (max(1, side // reduction) for side in header.size)
                return resize_image(_convert_pillow_image(photo), width, height)
        # JetPack 6's OpenCV fills in the rest of a truncated JPEG. Pillow raises, yet accepts a trailer.
        if bytes(content[:2]) == _JPEG_START and bytes(content[-2:]) != _JPEG_END:
            with Image.open(io.BytesIO(content.data)) as photo:
                photo.draft("L", (1, 1))
                photo.load()
        if (image := cv2.imdecode(content, REDUCTIONS[reduction])) is not None:
            return image
    raise RtiodError(f"{name} is truncated or damaged; replace or remove it")


def require_complete_image(path: Path) -> None:
    """Raise RtiodError for a truncated file. Only files without JPEG's or PNG's end marker are decoded."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 8))
        if not file.read().endswith((_JPEG_END, b"IEND\xaeB`\x82")):
            read_image(path, max(REDUCTIONS))


def encode_image(image: np.ndarray, suffix: str = ".jpg") -> bytes:
    return cv2.imencode(suffix, image)[1].tobytes()


def write_image(path: Path, image: np.ndarray) -> None:
    path.write_bytes(encode_image(image, path.suffix))


def find_files(directory: Path, suffixes: Collection[str] | None = None, recursive: bool = True) -> list[Path]:
    """Return the files with these `suffixes` in natural order, without hidden ones such as macOS's `._*`."""
    files = walk_directory(directory, recursive)[0]
    return sort_naturally(path for path in files if suffixes is None or path.suffix.lower() in suffixes)


def walk_directory(directory: Path, recursive: bool = True) -> tuple[list[Path], list[Path]]:
    """Return the files under `directory`, and the skipped paths: hidden, unreadable, or cyclic links."""
    files: list[Path] = []
    skipped: list[Path] = []
    roots = [directory.resolve()]
    walk = os.walk(directory, onerror=lambda error: skipped.append(Path(error.filename)), followlinks=True)
    for parent, directories, names in walk:
        current, entered = Path(parent), []
        for name in names:
            (skipped if name.startswith(".") else files).append(current / name)
        for name in sorted(directories) if recursive else ():
            target = (current / name).resolve() if (current / name).is_symlink() else None
            is_cycle = target and any(target.is_relative_to(root) or root.is_relative_to(target) for root in roots)
            if is_cycle or name.startswith("."):
                skipped.append(current / name)
            else:
                entered.append(name)
                roots += [target] if target else []
        directories[:] = entered
    return files, skipped


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort frame2 before frame10. Ties, such as 1 and 01, are ordered by their characters."""
    return sorted(paths, key=lambda path: (_natural_sort_key(path.parts[:-1]), _natural_sort_key(path.stem), path))


def find_images(directory: Path, recursive: bool = True) -> list[Path]:
    return find_files(directory, PHOTO_SUFFIXES, recursive)


def list_images(directory: Path) -> list[Path]:
    if not (paths := find_images(directory)):
        raise RtiodError(f"{directory} holds no images; expected files ending in {' '.join(sorted(IMAGE_SUFFIXES))}")
    return paths


def count_halvings(size: tuple[int, int], target_size: tuple[int, int]) -> int:
    """Return how often to halve `size` so that bilinear resizing to `target_size` skips no pixel."""
    count = 0
    while all(side >> count > 2 * target for side, target in zip(size, target_size, strict=True)):
        count += 1
    return count


def resize_image(image: np.ndarray, width: int, height: int, out: np.ndarray | None = None) -> np.ndarray:
    for _ in range(count_halvings((image.shape[1], image.shape[0]), (width, height))):
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2))
    return cv2.resize(image, (width, height), out)


def limit_image_size(image: np.ndarray, max_side: int) -> np.ndarray:
    scale = min(1, max_side / max(image.shape[:2]))
    return resize_image(image, max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale)))
