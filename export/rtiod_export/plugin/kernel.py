"""The deformable attention kernel, specialised for a layout so that its loops unroll."""

import math
from collections.abc import Sequence
from ctypes import c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

OPERATOR = "RtiodDeformableAttention"
_VECTOR_BYTES = 16


class Layout(NamedTuple):
    """The first three fields have one entry per level. The field names are the ONNX node's attributes."""

    heights: tuple[int, ...]
    widths: tuple[int, ...]
    points: tuple[int, ...]
    heads: int
    channels: int  # per head
    offset_scale: float

    def count_lanes(self, half: bool) -> int:
        """Return the number of channels that one thread loads as a vector."""
        return math.gcd(self.channels, _VECTOR_BYTES // (2 if half else 4))


@cache
def build_kernel_source(layout: Layout, half: bool) -> str:
    constants = {
        "HALF_VALUES": int(half),
        "HEIGHTS": ", ".join(map(str, layout.heights)),
        "WIDTHS": ", ".join(map(str, layout.widths)),
        "POINTS": ", ".join(map(str, layout.points)),
        "LEVELS": len(layout.points),
        "SAMPLES": sum(layout.points),
        "TOKENS": sum(map(math.prod, zip(layout.heights, layout.widths, strict=True))),
        "HEADS": layout.heads,
        "LANES": layout.count_lanes(half),
        "VECTORS": layout.channels // layout.count_lanes(half),
        "OFFSET_SCALE": f"float({layout.offset_scale!r})",
    }
    definitions = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    return definitions + Path(__file__).with_name("deformable.cu").read_text(encoding="utf-8")


def launch_attention(
    layout: Layout, half: bool, batch_size: int, query_count: int, addresses: Sequence[int], stream: int
) -> None:
    """`addresses` are those of the contiguous values, offsets, logits, boxes and output on the device."""
    from rtiod_runtime.backends.gpu import kernels  # an export does not need cuda-bindings

    thread_count = batch_size * query_count * layout.heads * layout.channels // layout.count_lanes(half)
    arguments: list[kernels.Argument] = [*map(c_void_p, addresses), c_int(query_count), c_int(thread_count)]
    kernels.launch_kernel(build_kernel_source(layout, half), "deformable_attention", thread_count, arguments, stream)
