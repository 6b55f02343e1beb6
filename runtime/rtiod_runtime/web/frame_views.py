"""A frame as the page displays it: an unannotated JPEG, with its boxes as data."""

import base64

import cv2
import numpy as np
from pydantic import BaseModel, Field

from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.utils.images import limit_image_size
from rtiod_runtime.web.schemas import DetectionRecord, Xyxy
from rtiod_runtime.web.unnamed_objects import find_unnamed_objects

_JPEG_QUALITY = 80


class FrameView(BaseModel):
    image: str = Field(description="A JPEG as a data URL. It may be smaller than the frame")
    width: int = Field(description="The frame's width. Boxes are in frame pixels")
    height: int
    frame: int
    position: float | None = Field(description="Seconds from the start of a video file")
    model_version: int
    detections: list[DetectionRecord]
    unnamed: list[Xyxy] = Field(description="Objects that the model proposes and does not classify")


def create_frame_view(result: FrameResult, detector: VersionDetector, max_side: int) -> FrameView:
    frame, detections = result.frame, result.detections
    jpeg = cv2.imencode(".jpg", limit_image_size(frame.pixels, max_side), (cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY))[1]
    return FrameView(
        image=encode_data_url(jpeg.tobytes()),
        width=frame.pixels.shape[1],
        height=frame.pixels.shape[0],
        frame=frame.index,
        position=frame.position,
        model_version=detections.model_version,
        detections=[DetectionRecord.model_validate(record) for record in detections.to_list()],
        unnamed=[round_box(unnamed.xyxy) for unnamed in find_unnamed_objects(result, detector)],
    )


def encode_data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def round_box(xyxy: np.ndarray) -> Xyxy:
    left, top, right, bottom = (round(coordinate, 2) for coordinate in xyxy.tolist())
    return left, top, right, bottom
