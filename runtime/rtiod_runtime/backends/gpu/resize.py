"""`Preprocessing.prepare_input` on the GPU. Normalisation is part of the network."""

from ctypes import c_int, c_void_p
from functools import cache
from pathlib import Path

from rtiod_runtime.backends.gpu import kernels
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.images import count_halvings

_SOURCE = Path(__file__).with_suffix(".cu").read_text(encoding="utf-8")


@cache
def build_resize_source(preprocessing: Preprocessing) -> str:
    blue, green, red = preprocessing.pad_color
    return (
        f"constexpr int INPUT_WIDTH = {preprocessing.width}, INPUT_HEIGHT = {preprocessing.height};\n"
        f"constexpr int PAD_BLUE = {blue}, PAD_GREEN = {green}, PAD_RED = {red};\n"
        f"constexpr int ANTIALIAS = {int(preprocessing.fit != 'letterbox')};\n{_SOURCE}"
    )


def resize_on_device(
    frame_address: int, width: int, height: int, input_address: int, preprocessing: Preprocessing, stream: int
) -> None:
    """Both addresses are of uint8 BGR pixels on the device; `width` and `height` are the frame's."""
    content_size = preprocessing.compute_content_size(width, height)
    block = 1 if preprocessing.fit != "letterbox" else 2 ** count_halvings((width, height), content_size)
    arguments: list[kernels.Argument] = [c_void_p(frame_address), c_void_p(input_address)]
    arguments += map(c_int, (width, height, *content_size, block))
    pixel_count = preprocessing.width * preprocessing.height
    kernels.launch_kernel(build_resize_source(preprocessing), "resize_frame", pixel_count, arguments, stream)
