"""Maps a frame to a network's input, and boxes back to the frame. Each manifest stores these settings."""

from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from rtiod_runtime.utils.images import resize_image

PAD_COLOUR = (114, 114, 114)
MAX_SIDE = 4096
Side = Annotated[int, Field(ge=64, le=MAX_SIDE, multiple_of=32)]
_Byte = Annotated[int, Field(ge=0, le=255)]


class Preprocessing(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    width: Side
    height: Side
    # "letterbox" keeps the aspect ratio and pads right and below. The other two reproduce the image processor of
    # transformers, with Pillow's filter: "stretch" fills the content region, and "contain" keeps the aspect ratio.
    fit: Literal["letterbox", "stretch", "contain"] = "letterbox"
    # BGR, on the 0-255 scale. The network applies them, so that its input stays uint8.
    mean: tuple[float, float, float] = (103.53, 116.28, 123.675)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (57.375, 57.12, 58.395)
    # The size of the top-left region, by default the whole input, and the BGR colour around it. Their defaults are
    # not serialized, so that model ids and cache keys equal those of releases without these fields.
    content_size: tuple[PositiveInt, PositiveInt] | None = Field(default=None, exclude_if=lambda size: size is None)
    pad_color: tuple[_Byte, _Byte, _Byte] = Field(default=PAD_COLOUR, exclude_if=lambda color: color == PAD_COLOUR)

    @model_validator(mode="after")
    def _check_content_size(self) -> "Preprocessing":
        if self.content_size and (self.content_size[0] > self.width or self.content_size[1] > self.height):
            raise ValueError(f"content_size {self.content_size} exceeds the input of {self.width}x{self.height}")
        return self

    def compute_content_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height in input pixels of a resized frame of `width` x `height`."""
        max_width, max_height = self.content_size or (self.width, self.height)
        if self.fit == "stretch":
            return max_width, max_height
        scale = min(max_width / width, max_height / height)
        to_integer = int if self.fit == "contain" else round
        return max(1, to_integer(width * scale)), max(1, to_integer(height * scale))

    def compute_scale(self, width: int, height: int) -> np.ndarray:
        """Return input pixels per frame pixel, along x and y."""
        return np.array(self.compute_content_size(width, height), np.float32) / np.array((width, height), np.float32)

    def prepare_input(self, frame: np.ndarray) -> np.ndarray:
        """Resize and pad a uint8 BGR `frame` to [height, width, 3]."""
        width, height = self.compute_content_size(frame.shape[1], frame.shape[0])
        padded = np.empty((self.height, self.width, 3), np.uint8)
        pad_row = np.tile(np.array(self.pad_color, np.uint8), (self.width, 1))  # broadcasts faster than one pixel
        padded[height:], padded[:, width:] = pad_row, pad_row[width:]
        if self.fit == "letterbox":
            resize_image(frame, width, height, padded[:height, :width])
        else:
            resized = Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR)
            padded[:height, :width] = np.asarray(resized)
        return padded

    def map_boxes_to_frame(self, xyxy: np.ndarray, width: int, height: int) -> np.ndarray:
        """Convert `xyxy` [N, 4] from input pixels to those of a frame of `width` x `height`, clipped to the frame."""
        boxes = xyxy / np.tile(self.compute_scale(width, height), 2)
        return boxes.clip(0, np.array((width, height, width, height), np.float32))
