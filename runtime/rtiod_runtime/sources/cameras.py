"""Live sources. A source that is down, stalls or disconnects is retried indefinitely."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from threading import Event

import cv2

from rtiod_runtime.sources import DEFAULT_FPS, Capture
from rtiod_runtime.utils.progress import print_message

STALL_SECONDS = 5
_RETRY_SECONDS = 1.0
_USB_MODES = ((1280, 720), (1920, 1080))  # nearly every camera has these

os.environ.setdefault("OPENCV_VIDEOIO_V4L_SELECT_TIMEOUT", str(STALL_SECONDS))
# `Camera.read_captures` reports each failure once. In JetPack 6's OpenCV 4.8 this function is at the top level.
getattr(cv2.utils, "logging", cv2).setLogLevel(0)


class Camera(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self.fps = DEFAULT_FPS
        self.live = True
        self._is_finished = False  # there will be no more frames, so reconnecting is pointless
        self._failure = ""  # why the last connection ended, if that is known

    @abstractmethod
    def connect(self, stop: Event) -> Iterator[Capture]:
        """Yield the frames of one connection."""

    def read_captures(self, stop: Event) -> Iterator[Capture]:
        is_reported_down = False
        while True:
            for capture in self.connect(stop):
                if is_reported_down:
                    print_message(f"{self.name} is giving frames.")
                    is_reported_down = False
                yield capture
            if self._is_finished:
                return
            if not is_reported_down and not stop.is_set():
                reason = f" ({self._failure})" if self._failure else ""
                print_message(f"{self.name} gives no frames{reason}; retrying until it does.")
                is_reported_down = True
            if stop.wait(_RETRY_SECONDS):
                return


class UsbCamera(Camera):
    def __init__(self, device: int | str, name: str, input_size: tuple[int, int]) -> None:
        super().__init__(name)
        self._device = device
        # The smallest mode that a letterbox does not have to enlarge. The driver selects its nearest mode.
        large_modes = (mode for mode in _USB_MODES if mode[0] >= input_size[0] or mode[1] >= input_size[1])
        self._size = next(large_modes, _USB_MODES[-1])

    def connect(self, stop: Event) -> Iterator[Capture]:
        # By default JetPack's OpenCV uses GStreamer, which ignores the settings below.
        camera = cv2.VideoCapture(self._device, cv2.CAP_V4L2 if sys.platform == "linux" else cv2.CAP_ANY)
        try:
            with suppress(cv2.error):  # a corrupt frame counts as a disconnection
                # The format comes first: USB 2 carries these sizes at full rate only when they are compressed.
                camera.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
                camera.set(cv2.CAP_PROP_FRAME_WIDTH, self._size[0])
                camera.set(cv2.CAP_PROP_FRAME_HEIGHT, self._size[1])
                self.fps = fps if 0 < (fps := camera.get(cv2.CAP_PROP_FPS)) <= 1000 else DEFAULT_FPS
                while (read := camera.read())[0]:
                    yield Capture(self.name, read[1])
        finally:
            camera.release()
