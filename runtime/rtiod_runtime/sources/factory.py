"""Creates sources from command-line arguments, with names that contain no password."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.redaction import redact_address
from rtiod_runtime.sources import Source
from rtiod_runtime.sources.cameras import UsbCamera
from rtiod_runtime.sources.files import join_file_sources, open_file_source
from rtiod_runtime.sources.gstreamer import GStreamerCamera, build_csi_pipeline
from rtiod_runtime.sources.network import SCHEMES, NetworkStream
from rtiod_runtime.utils.addresses import (
    get_pipeline_name,
    may_contain_secret,
    parse_address,
    resolve_environment_reference,
)


def open_sources(
    addresses: Sequence[str], input_size: tuple[int, int] = (0, 0), join_files: bool = False
) -> list[Source]:
    """Open one source per address. Cameras whose redacted names are equal are numbered from the second on.

    input_size: the model's width and height, which a USB camera's mode should cover.
    join_files: read the files of one camera as one source, as if they were in one directory.
    """
    sources = [_open_source(resolve_environment_reference(text), input_size) for text in addresses]
    if join_files:
        sources = join_file_sources(sources)
    name_counts = Counter[str]()
    for source in sources:
        name_counts[source.name] += 1
        if source.live and name_counts[source.name] > 1:
            source.name += f" #{name_counts[source.name]}"
    return sources


def _open_source(text: str, input_size: tuple[int, int]) -> Source:
    if sensor := re.fullmatch(r"csi://(\d+)", text):
        return GStreamerCamera(build_csi_pipeline(int(sensor[1])), text)
    if re.match(r"\w+://", text):
        if text.partition(":")[0].lower() not in SCHEMES:
            raise RtiodError(f"{redact_address(text)} is not a kind of stream that rtiod reads; use RTSP or HTTP")
        return NetworkStream(parse_address(text), redact_address(text))
    if not os.path.lexists(text):
        if name := get_pipeline_name(text):
            return GStreamerCamera(text, name)
        if text.isdecimal():
            return UsbCamera(int(text), f"camera {text}", input_size)
        if may_contain_secret(text):
            raise RtiodError("a source is neither a file nor an address; begin it with rtsp:// or http://")
    if text.startswith(("/dev/video", "/dev/v4l/")):
        return UsbCamera(text, text, input_size)
    return open_file_source(Path(text))
