"""Images without boxes, and images without objects."""

import json

import numpy as np
import pytest
from PIL import Image

from label_writers import write_blank_image, write_text
from rtiod import RtiodError
from rtiod.data.formats import read_labels
from rtiod_runtime.model_store.preprocessing import PAD_COLOUR
from support import run_failing, run_rtiod


def map_filenames_to_classes(dataset):
    return {image.path.name: dataset.classes[image.labels.item()].name for image in dataset.images}


def write_drawing(path, scale=1):
    """A red rectangle on transparent black, with a faint shadow."""
    pixels = np.zeros((60, 80, 4), np.uint8)
    pixels[10:45, 20:75] = (0, 0, 0, 40)
    pixels[10:40, 20:70] = (255, 0, 0, 255)
    Image.fromarray(pixels.repeat(scale, 0).repeat(scale, 1)).save(path)
    return path


def test_read_labels_unboxed_image_takes_class_from_directory_or_stem(tmp_path):
    names = {
        "cone/IMG_0001.jpg": "cone",
        "cone/night/IMG_0002.jpg": "cone",
        "train/a.jpg": "train",
        "road  works.png": "road works",
        "warning--kangaroo--g1.png": "warning--kangaroo",
        "warning--kangaroo--g2.png": "warning--kangaroo",
    }
    for name in names:
        write_blank_image(tmp_path / name)
    write_text(tmp_path / "LICENSE", "MIT")
    dataset = read_labels(tmp_path)
    assert map_filenames_to_classes(dataset) == {name.rpartition("/")[2]: each for name, each in names.items()}
    assert dataset.classes[-1].parents == ("warning",)
    assert all(image.is_single_object and image.xyxy.tolist() == [[0, 0, 320, 240]] for image in dataset.images)
    assert map_filenames_to_classes(read_labels(tmp_path / "cone/IMG_0001.jpg")) == {"IMG_0001.jpg": "IMG_0001"}


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_read_labels_transparency_gives_box_and_grey_background(mode, tmp_path):
    path = write_drawing(tmp_path / "stop.png")
    if mode == "P":
        Image.open(path).quantize().save(path)
    (image,) = read_labels(path).images
    assert image.xyxy.tolist() == [[20, 10, 70, 40]]
    assert image.read()[0, 0].tolist() == list(PAD_COLOUR)
    assert image.read()[20, 30].tolist() == [0, 0, 255]
    assert (image.alpha[0, 0], image.alpha[20, 30]) == (0, 255)


def test_read_labels_large_drawing_is_downscaled_with_its_box(tmp_path):
    (image,) = read_labels(write_drawing(tmp_path / "stop.png", scale=16)).images
    assert image.read().shape[:2] == image.alpha.shape == (image.height, image.width) == (384, 512)
    np.testing.assert_allclose(image.xyxy, [[128, 64, 448, 256]], atol=1)


def test_read_labels_opaque_alpha_is_dropped_and_blank_image_raises(tmp_path):
    Image.new("RGBA", (9, 9), (1, 2, 3, 255)).save(tmp_path / "opaque.png")
    assert read_labels(tmp_path / "opaque.png").images[0].alpha is None
    Image.new("RGBA", (9, 9)).save(tmp_path / "blank.png")
    with pytest.raises(RtiodError, match=r"blank\.png is wholly transparent"):
        read_labels(tmp_path)


SHORT = json.dumps({"classes": [], "images": [{"file": "photos/a.jpg"}]})


@pytest.mark.parametrize(
    ("image_names", "files", "given", "cause"),
    [
        (["a.jpg"], {"boxes.csv": "filename,xmin"}, "", "boxes.csv is neither"),
        (["a.jpg"], {"a.txt": "Car 0.0 0 1.5 10 10 50 50"}, "", "a.txt is neither"),
        (["a.jpg"], {"labels.json": '{"images": ['}, "", "labels.json is not JSON"),
        (["a.jpg"], {"via.json": '{"a.jpg": {"regions": []}}'}, "", "via.json is not in a known format"),
        (["images/a.jpg"], {}, "", "directory `images`"),
        (["train/a.jpg", "valid/b.jpg"], {}, "", "directory `valid`"),
        (["IMG_0001.jpg", "IMG_0002.jpg"], {}, "", "IMG_0001 are not classes"),
        (["images/train/a.jpg"], {"labels/train/a.txt": "0 .5 .5 .1 .1"}, "images/train", "has labels in .*a.txt"),
        (["JPEGImages/a.jpg"], {"Annotations/a.xml": "<annotation/>"}, "JPEGImages", "has labels in .*a.xml"),
        (["photos/a.jpg"], {"signs.json": SHORT}, "photos", "has labels in .*signs.json"),
        (["photos/a.jpg"], {"signs.json": SHORT}, "photos/a.jpg", "has labels in .*signs.json"),
    ],
)
def test_read_labels_labelled_set_is_not_read_as_single_object_images(image_names, files, given, cause, tmp_path):
    for name in image_names:
        write_blank_image(tmp_path / name)
    for name, text in files.items():
        write_text(tmp_path / name, text)
    with pytest.raises(RtiodError, match=cause):
        read_labels(tmp_path / given)


def test_read_labels_unrelated_label_file_is_ignored(tmp_path):
    write_blank_image(tmp_path / "photos/a.jpg")
    write_text(tmp_path / "signs.json", SHORT)
    write_blank_image(tmp_path / "new/cone/a.jpg")
    assert map_filenames_to_classes(read_labels(tmp_path / "new")) == {"a.jpg": "cone"}


def test_read_labels_unboxed_validation_images_raise(tmp_path):
    with pytest.raises(RtiodError, match="holds no labels"):
        read_labels(write_blank_image(tmp_path / "cone.jpg"), split="val")


def test_read_labels_file_without_boxes_gives_negatives(tmp_path):
    photo = write_blank_image(tmp_path / "photos/a.jpg")
    dataset = read_labels(write_text(tmp_path / "empty.json", SHORT))
    assert dataset.classes == []
    assert [(image.path, image.xyxy.shape, image.is_single_object) for image in dataset.images] == [
        (photo, (0, 4), False)
    ]


def test_check_describes_single_object_images_and_negatives(tiny, tmp_path):
    write_blank_image(tmp_path / "new/cone/a.jpg")
    write_drawing(tmp_path / "new/stop.png")
    counts = json.loads(run_rtiod("check", tmp_path / "new", "--model", tiny, "--json"))
    assert (counts["close_ups"], counts["boxes_per_class"]) == (2, {"cone": 1, "stop": 1})
    assert "2 images without boxes" in run_rtiod("check", tmp_path / "new", "--model", tiny)
    write_blank_image(tmp_path / "photos/a.jpg")
    assert "negatives" in run_rtiod("check", write_text(tmp_path / "empty.json", SHORT), "--model", tiny)


def test_check_video_error_suggests_negatives_and_serve(tmp_path):
    (tmp_path / "drive.mp4").write_bytes(b"\0\0\0 ftypisom\xff")
    message = run_failing("check", tmp_path / "drive.mp4")
    assert "--negatives" in message
    assert "rtiod serve" in message
