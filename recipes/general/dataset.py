"""All training images and boxes, resident on the training device."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.nn import functional

from rtiod.models.general_network import SIGN_CLASS

IMAGE_SIDE, MAX_IMAGE_BOXES = 256, 48
MIP_FACTORS = (1, 2, 4)


class DeviceDataset:
    """GTSDB's crops, then COCO's images."""

    def __init__(self, work_directory: Path, coco_side: float) -> None:
        """COCO's images get their original aspect ratio back, at an area of `coco_side` squared."""
        self._directory, self._coco_side = work_directory, coco_side
        self._labels, signs = dict(np.load(work_directory / "labels.npz")), np.load(work_directory / "signs.npz")
        self.gtsdb_count = len(signs["length"])
        capacity = self.gtsdb_count + len(self._labels["image_ids"])
        self.pixels = torch.empty(capacity, IMAGE_SIDE, IMAGE_SIDE, 3, dtype=torch.uint8)  # BGR
        self.xyxy = torch.zeros(capacity, MAX_IMAGE_BOXES, 4)  # fractions of the image
        self.classes = torch.full((capacity, MAX_IMAGE_BOXES), -1)  # -1 is padding
        self.sizes = torch.zeros(capacity, 2)
        self.image_count = 0
        xyxy = signs["xyxy"]
        classes = np.where(xyxy[..., 2] > 0, SIGN_CLASS, -1)
        self._append(split_files(signs), xyxy, classes, np.full((len(xyxy), 2), IMAGE_SIDE))
        drawings = torch.tensor(signs["drawings"]).permute(0, 3, 1, 2) / 255
        mips = [functional.avg_pool2d(drawings, factor) for factor in MIP_FACTORS]
        # [mip level, drawing, 4, side, side]
        self.drawings = torch.stack([functional.interpolate(mip, drawings.shape[2:], mode="bilinear") for mip in mips])

    def load_shards(self) -> None:
        for path in sorted(self._directory.glob("shards/*.npz")):
            shard = np.load(path)
            self.append_coco_images(shard["index"], split_files(shard))

    def append_coco_images(self, indices: np.ndarray, files: list[np.ndarray]) -> None:
        """`indices` are into the labels' `image_ids`, and `files` are the encoded images."""
        labels = self._labels
        rows = np.searchsorted(labels["image_indices"], indices[:, None]) + np.arange(MAX_IMAGE_BOXES)
        is_valid = rows < np.searchsorted(labels["image_indices"], indices[:, None], "right")
        rows = rows * is_valid
        sizes = labels["sizes"][indices].astype(float)
        sizes *= self._coco_side / np.sqrt(sizes.prod(1, keepdims=True))
        classes = np.where(is_valid, labels["class_ids"][rows].astype(int), -1)
        self._append(files, labels["xyxy"][rows] / 65535, classes, sizes)

    def remove_coco_images(self) -> None:
        self.image_count = self.gtsdb_count

    def _append(self, files: list[np.ndarray], xyxy: np.ndarray, classes: np.ndarray, sizes: np.ndarray) -> None:
        with ThreadPoolExecutor() as pool:
            pixels = np.stack(list(pool.map(lambda file: cv2.imdecode(file, cv2.IMREAD_COLOR), files)))
        start = self.image_count
        for target, array in ((self.pixels, pixels), (self.xyxy, xyxy), (self.classes, classes), (self.sizes, sizes)):
            target[start : start + len(files), : array.shape[1]].copy_(torch.from_numpy(array))
        self.image_count += len(files)


def split_files(archive: np.lib.npyio.NpzFile) -> list[np.ndarray]:
    return np.split(archive["data"], np.cumsum(archive["length"])[:-1])
