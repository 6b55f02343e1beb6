"""Packs the training inputs into one directory, from which an offline machine can train.

python -m recipes.general.prepare DATA TRAIN2017 WORK
"""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import torch
import typer
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import Dinov2Model

from recipes.general.dataset import IMAGE_SIDE
from recipes.general.teacher import DINO_SOURCE
from recipes.mobilenet import SOURCE, list_timm_layers
from rtiod.models.backbones.mobilenet import MobileNet
from rtiod.models.pretrained.hub import download_hub_file

SHARD_IMAGE_COUNT = 2000
VALIDATION_ID_DIVISOR = 24
CROPS_PER_FRAME, MAX_SIGNS_PER_CROP = 4, 8
DRAWING_SIDE = 64


def pack_images(images: list[Image.Image], quality: int) -> dict[str, np.ndarray]:
    """Return the concatenated WebP files as `data`, and their sizes in bytes as `length`."""

    def encode_webp(image: Image.Image) -> bytes:
        buffer = io.BytesIO()
        image.save(buffer, "WEBP", quality=quality, method=2)
        return buffer.getvalue()

    with ThreadPoolExecutor() as pool:
        files = list(pool.map(encode_webp, images))
    return {"data": np.frombuffer(b"".join(files), np.uint8), "length": np.array([len(file) for file in files])}


def write_shards(data_directory: Path, image_directory: Path, work_directory: Path) -> None:
    image_ids = np.load(data_directory / "coco/train-labels.npz")["image_ids"]
    indices = np.random.default_rng(0).permutation(np.flatnonzero(image_ids % VALIDATION_ID_DIVISOR))
    for start in range(0, len(indices), SHARD_IMAGE_COUNT):
        shard = indices[start : start + SHARD_IMAGE_COUNT]
        images = [Image.open(image_directory / f"{image_id:012d}.jpg").convert("RGB") for image_id in image_ids[shard]]
        np.savez(work_directory / f"shards/{start:06d}.npz", index=shard, **pack_images(images, 40))


def write_signs(data_directory: Path, work_directory: Path) -> None:
    """Write square crops of GTSDB's training frames, most around a sign, and the catalogue's premultiplied drawings."""
    labels, random = json.loads((data_directory / "gtsdb/train43.json").read_text()), np.random.default_rng(0)
    crops, crop_boxes = [], []
    for entry in labels["images"]:
        xyxy = np.array([box["bbox"] for box in labels["annotations"] if box["image_id"] == entry["id"]], float)
        xyxy[:, 2:] += xyxy[:, :2]
        frame = Image.open(data_directory / "gtsdb" / entry["file_name"])
        for crop_index in range(CROPS_PER_FRAME):
            side = random.integers(380, 640)
            limit, centre = np.array(frame.size) - side, random.choice(xyxy).reshape(2, 2).mean(0)
            origin = centre - side * random.uniform(0.15, 0.85, 2) if crop_index else random.uniform(0, limit)
            x, y = origin.clip(0, limit).astype(int)
            scaled = (xyxy - (x, y, x, y)) / side
            clipped = scaled.clip(0, 1)
            visible = clipped[(clipped[:, 2:] - clipped[:, :2]).prod(1) > 0.3 * (scaled[:, 2:] - scaled[:, :2]).prod(1)]
            crop_boxes.append(np.pad(visible, ((0, MAX_SIGNS_PER_CROP - len(visible)), (0, 0))))
            crops.append(frame.resize((IMAGE_SIDE, IMAGE_SIDE), box=(x, y, x + side, y + side)))
    drawings = [read_drawing(path) for path in sorted(data_directory.glob("sign-catalogue/*.png"))]
    arrays = {"xyxy": np.array(crop_boxes, np.float32), "drawings": np.stack(drawings), **pack_images(crops, 60)}
    np.savez_compressed(work_directory / "signs.npz", **arrays)


def read_drawing(path: Path) -> np.ndarray:
    """Return premultiplied BGRA, with the two low bits cleared so that it compresses well."""
    premultiplied = Image.open(path).convert("RGBA").convert("RGBa").resize((DRAWING_SIDE, DRAWING_SIDE))
    return cv2.cvtColor(np.asarray(premultiplied), cv2.COLOR_RGBA2BGRA) & 0xFC


def write_pretrained_weights(work_directory: Path) -> None:
    Dinov2Model.from_pretrained(DINO_SOURCE).to(torch.bfloat16).save_pretrained(work_directory / "dinov2")
    source = load_file(download_hub_file(SOURCE, "model.safetensors"))
    source["conv_stem.weight"] = source["conv_stem.weight"].flip(1)  # RGB to BGR
    statistics = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
    tensors = [
        source[key]
        for block in list_timm_layers(source)
        for conv, norm in block
        for key in (f"{conv}.weight", *(f"{norm}.{name}" for name in statistics))
    ]
    weights = dict(zip(MobileNet(batch_norm=True).state_dict(), tensors, strict=True))
    save_file(weights, work_directory / "backbone.safetensors")


def main(data_directory: Path, image_directory: Path, work_directory: Path) -> None:
    (work_directory / "shards").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(data_directory / "coco/train-labels.npz", work_directory / "labels.npz")
    write_pretrained_weights(work_directory)
    write_signs(data_directory, work_directory)
    write_shards(data_directory, image_directory, work_directory)


if __name__ == "__main__":
    typer.run(main)
