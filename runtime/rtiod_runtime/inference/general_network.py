"""Runs the packaged general network, which outputs class-agnostic boxes and embeddings."""

import math
from functools import cache
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

from rtiod_runtime.backends import ExportBackend
from rtiod_runtime.backends.factory import open_graph
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.backend_config import BackendConfig

GENERAL_DIRECTORY = Path(__file__).parents[1] / "general"
INPUT_SIZES = ((512, 288), (448, 352), (384, 384), (352, 448), (288, 512))
QUERY_COUNT = 100
# `weight` [82, D] and `bias` [82] under the prefixes `queries.` and `tokens.`.
COCO_CLASSIFIERS = load_file(GENERAL_DIRECTORY / "classes.safetensors")
OBJECTNESS_ROW = 81  # after COCO's 80 classes and "road sign"
EMBEDDING_WIDTH = COCO_CLASSIFIERS["tokens.weight"].shape[1]
STRIDES = (8, 16, 32)
_ANCHOR_SIDE_STRIDES = 4


class Features(NamedTuple):
    """The network's outputs for one image. Boxes are xyxy in input pixels."""

    query_boxes: np.ndarray  # [QUERY_COUNT, 4], refined by the decoder
    query_embeddings: np.ndarray  # [QUERY_COUNT, D]
    token_boxes: np.ndarray  # [T, 4], for every encoder token, level by level in raster order
    token_embeddings: np.ndarray  # [T, D]
    preprocessing: Preprocessing
    image_size: tuple[int, int]  # width and height

    @property
    def anchors(self) -> np.ndarray:
        return generate_anchors(self.preprocessing.width, self.preprocessing.height)

    def select_tokens(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the embeddings, boxes and anchors of the tokens at `indices`."""
        return self.token_embeddings[indices], self.token_boxes[indices], self.anchors[indices]

    def map_to_input(self, xyxy: np.ndarray) -> np.ndarray:
        return xyxy * np.tile(self.preprocessing.compute_scale(*self.image_size), 2)

    def map_to_image(self, xyxy: np.ndarray) -> np.ndarray:
        return self.preprocessing.map_boxes_to_frame(xyxy, *self.image_size)

    def pool_tokens(self, xyxy: np.ndarray) -> np.ndarray:
        """Return the mean [N, D] of the finest level's tokens in each box of `xyxy` [N, 4], in input pixels."""
        grid_size = np.array((self.preprocessing.width, self.preprocessing.height)) // STRIDES[0]
        grid = self.token_embeddings[: grid_size.prod()].reshape(*grid_size[::-1], -1)
        starts = (xyxy[:, :2] / STRIDES[0]).round().astype(int).clip(0, grid_size - 1)
        ends = np.maximum((xyxy[:, 2:] / STRIDES[0]).round().astype(int), starts + 1)
        means = [grid[top:bottom, left:right].mean((0, 1)) for left, top, right, bottom in np.hstack((starts, ends))]
        return np.array(means, np.float32).reshape(-1, EMBEDDING_WIDTH)


class GeneralNetwork:
    """Thread-safe. The graph for an input size is opened when an image first needs it."""

    def __init__(self, config: BackendConfig, threads: int) -> None:
        self._config, self._threads = config, threads
        self._graphs: dict[tuple[int, int], ExportBackend] = {}
        self._locks = {size: Lock() for size in INPUT_SIZES}  # opening one graph must not block the others' callers

    def compute_features(self, image: np.ndarray) -> Features:
        """`image` is uint8 BGR [H, W, 3], of any size."""
        image_size = image.shape[1], image.shape[0]
        width, height = select_input_size(*image_size)
        preprocessing = Preprocessing(width=width, height=height)
        graph = self._get_graph(width, height)
        boxes, embeddings = graph.run(
            np.ascontiguousarray(image) if graph.resizes else preprocessing.prepare_input(image)
        )
        queries, tokens = slice(QUERY_COUNT), slice(QUERY_COUNT, None)
        return Features(
            boxes[queries], embeddings[queries], boxes[tokens], embeddings[tokens], preprocessing, image_size
        )

    def _get_graph(self, width: int, height: int) -> ExportBackend:
        with self._locks[width, height]:
            if (width, height) not in self._graphs:
                # ONNX Runtime has no integer convolution with a float output, so the INT8 graph would slow it.
                is_int8 = self._config.precision == "int8" and self._config.format.library == "openvino"
                path = GENERAL_DIRECTORY / f"{width}x{height}{'.int8' * is_int8}.onnx"
                self._graphs[width, height] = open_graph(path, self._config, self._threads)
            return self._graphs[width, height]


@cache
def get_general_network(config: BackendConfig, threads: int) -> GeneralNetwork:
    """Return the process's one instance for these settings, so that a new version loads no graph again."""
    return GeneralNetwork(config, threads)


def select_input_size(width: int, height: int) -> tuple[int, int]:
    """Return the input size with the nearest aspect ratio."""
    return min(INPUT_SIZES, key=lambda size: abs(math.log(size[0] * height / (size[1] * width))))


@cache
def generate_anchors(width: int, height: int) -> np.ndarray:
    """Return the centre x, centre y and side [T, 3] of each token's square anchor, in input pixels."""
    levels = []
    for stride in STRIDES:
        y, x = np.mgrid[: height // stride, : width // stride].reshape(2, -1) + 0.5
        levels.append(stride * np.column_stack((x, y, np.full_like(x, _ANCHOR_SIDE_STRIDES))))
    return np.concatenate(levels, dtype=np.float32)


def encode_boxes(xyxy: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return deltas [N, 4]: the centre's offset in anchor sides, and the log of each side over the anchor's."""
    centres, sizes = (xyxy[:, :2] + xyxy[:, 2:]) / 2, np.maximum(xyxy[:, 2:] - xyxy[:, :2], 1)
    return np.hstack(((centres - anchors[:, :2]) / anchors[:, 2:], np.log(sizes / anchors[:, 2:])))


def decode_boxes(deltas: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Invert `encode_boxes`."""
    centres = anchors[:, :2] + deltas[:, :2] * anchors[:, 2:]
    half_sizes = np.exp(deltas[:, 2:].clip(-4, 4)) * anchors[:, 2:] / 2
    return np.hstack((centres - half_sizes, centres + half_sizes))
