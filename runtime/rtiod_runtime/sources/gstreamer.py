"""GStreamer pipelines, run in this process so that their passwords appear in no command line.

pip's OpenCV is built without GStreamer and PyGObject has no wheel, so the system's libraries are called with ctypes.
"""

import ctypes
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from ctypes.util import find_library
from functools import cache
from threading import Event

import cv2
import numpy as np

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.sources import DEFAULT_FPS, Capture
from rtiod_runtime.sources.cameras import STALL_SECONDS, Camera

_START_TIMEOUT_SECONDS = 30
_POLL_NANOSECONDS = 200_000_000
_STATE_NULL, _STATE_PLAYING = 1, 4  # GstState
_MESSAGE_ERROR = 2  # GstMessageType
# BGRx has four bytes per pixel, so rows are never padded.
_SINK = "videoconvert ! video/x-raw,format=BGRx ! appsink name=rtiod max-buffers=2"


class _GError(ctypes.Structure):
    _fields_ = (("domain", c_uint32), ("code", c_int), ("message", c_char_p))


# The result type, then the argument types.
_SIGNATURES = {
    "gst_init": (None, c_void_p, c_void_p),
    "gst_parse_launch": (c_void_p, c_char_p, POINTER(POINTER(_GError))),
    "gst_bin_get_by_name": (c_void_p, c_void_p, c_char_p),
    "gst_element_set_state": (c_int, c_void_p, c_int),
    "gst_element_get_bus": (c_void_p, c_void_p),
    "gst_bus_pop_filtered": (c_void_p, c_void_p, c_int),
    "gst_app_sink_try_pull_sample": (c_void_p, c_void_p, c_uint64),
    "gst_app_sink_is_eos": (c_int, c_void_p),
    "gst_sample_get_caps": (c_void_p, c_void_p),
    "gst_sample_get_buffer": (c_void_p, c_void_p),
    "gst_caps_get_structure": (c_void_p, c_void_p, c_uint32),
    "gst_structure_get_int": (c_int, c_void_p, c_char_p, POINTER(c_int)),
    "gst_structure_get_fraction": (c_int, c_void_p, c_char_p, POINTER(c_int), POINTER(c_int)),
    "gst_buffer_extract": (c_size_t, c_void_p, c_size_t, c_void_p, c_size_t),
    "gst_mini_object_unref": (None, c_void_p),
    "gst_object_unref": (None, c_void_p),
}


@cache
def load_gstreamer() -> ctypes.CDLL:
    """Load and initialise libgstapp, which links libgstreamer. Raises OSError if it is not installed."""
    library = ctypes.CDLL(find_library("gstapp-1.0") or "libgstapp-1.0.so.0")
    for name, (result_type, *argument_types) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result_type, argument_types
    library.gst_init(None, None)
    return library


def build_csi_pipeline(sensor_id: int) -> str:
    """Return the pipeline of a Jetson camera, with colour conversion in hardware."""
    mode = "video/x-raw(memory:NVMM),width=1280,height=720,format=NV12"
    return f"nvarguscamerasrc sensor-id={sensor_id} ! {mode} ! nvvidconv ! video/x-raw,format=BGRx"


class GStreamerCamera(Camera):
    def __init__(self, pipeline: str, name: str) -> None:
        super().__init__(name)
        try:
            self._gst = load_gstreamer()
        except OSError:
            remedy = "install it, as with `apt install gstreamer1.0-plugins-base`"
            raise RtiodError(f"{name} needs GStreamer; {remedy}") from None
        # Pipelines written for OpenCV end in an appsink, which `_SINK` replaces.
        self._description = re.sub(r"!\s*appsink\b[^!]*$", "", pipeline) + f" ! {_SINK}"

    def connect(self, stop: Event) -> Iterator[Capture]:
        gst = self._gst
        with ExitStack() as cleanup:
            pipeline = self._parse_pipeline()
            sink, bus = gst.gst_bin_get_by_name(pipeline, b"rtiod"), gst.gst_element_get_bus(pipeline)
            for reference in (pipeline, sink, bus):
                cleanup.callback(gst.gst_object_unref, reference)
            # This releases the device. A Jetson's camera daemon can hang if a client exits without it.
            cleanup.callback(gst.gst_element_set_state, pipeline, _STATE_NULL)
            gst.gst_element_set_state(pipeline, _STATE_PLAYING)
            deadline = time.monotonic() + _START_TIMEOUT_SECONDS
            while not stop.is_set() and time.monotonic() < deadline:
                if message := gst.gst_bus_pop_filtered(bus, _MESSAGE_ERROR):  # discards all other messages
                    gst.gst_mini_object_unref(message)
                    return
                if sample := gst.gst_app_sink_try_pull_sample(sink, _POLL_NANOSECONDS):
                    pixels = self._convert_sample(sample)
                    gst.gst_mini_object_unref(sample)
                    yield Capture(self.name, pixels)
                    deadline = time.monotonic() + STALL_SECONDS
                elif gst.gst_app_sink_is_eos(sink):
                    return

    def _parse_pipeline(self) -> int:
        error = POINTER(_GError)()
        pipeline = self._gst.gst_parse_launch(self._description.encode(errors="surrogateescape"), byref(error))
        if error:
            # The message ends with the rejected value, which may be a password.
            cause = re.split(r' to "|://', error.contents.message.decode(errors="replace"))[0]
            raise RtiodError(f"GStreamer rejects {self.name} ({cause}); correct it, or install the element")
        return pipeline

    def _convert_sample(self, sample: int) -> np.ndarray:
        """Return a GstSample as uint8 BGR [H, W, 3] with square pixels."""
        gst, width, height = self._gst, c_int(), c_int()
        caps = gst.gst_caps_get_structure(gst.gst_sample_get_caps(sample), 0)
        gst.gst_structure_get_int(caps, b"width", byref(width))
        gst.gst_structure_get_int(caps, b"height", byref(height))
        self.fps = self._get_fraction(caps, b"framerate") or DEFAULT_FPS
        bgrx = np.empty((height.value, width.value, 4), np.uint8)
        gst.gst_buffer_extract(gst.gst_sample_get_buffer(sample), 0, bgrx.ctypes.data, bgrx.nbytes)
        pixels = cv2.cvtColor(bgrx, cv2.COLOR_BGRA2BGR)
        display_width = round(width.value * (self._get_fraction(caps, b"pixel-aspect-ratio") or 1))
        return pixels if display_width == width.value else cv2.resize(pixels, (display_width, height.value))

    def _get_fraction(self, caps: int, name: bytes) -> float:
        """Return 0 if the field is absent."""
        numerator, denominator = c_int(0), c_int(1)
        self._gst.gst_structure_get_fraction(caps, name, byref(numerator), byref(denominator))
        return numerator.value / denominator.value
