"""The directory layouts of labelling tools: accepted layouts, skipped items, and rejected ambiguities."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from label_writers import write_blank_image, write_text
from rtiod import RtiodError
from rtiod.data.formats import read_labels, read_stored_labels
from rtiod.data.formats.records import compute_rotated_bounds
from rtiod_runtime.model_store.manifest import clean_class_name, normalize_class_name

BOX = [100, 60, 180, 140]  # in an image of 320×240
LINE = "0 0.4375 0.416667 0.25 0.333333"
NAMES = "names: [cone]\n"


def write_tree(root, files):
    """Write a blank image for each name whose content is None, and otherwise text or JSON."""
    for name, content in files.items():
        if content is None:
            write_blank_image(root / name)
        else:
            write_text(root / name, content if isinstance(content, str) else json.dumps(content))
    return root


def read_boxes(root, given="", **options):
    """Return each image's boxes, by its path under `root`."""
    images = read_labels(root / given, **options).images
    return {image.path.relative_to(root).as_posix(): image.xyxy.round().tolist() for image in images}


def build_yolo(*stems, images="images/train", labels="labels/train"):
    return {f"{images}/{stem}.jpg": None for stem in stems} | {f"{labels}/{stem}.txt": LINE for stem in stems}


def build_coco(*names, **annotation):
    return {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(names)],
        "annotations": [
            {"image_id": index, "category_id": 1, "bbox": [100, 60, 80, 80], **annotation}
            for index in range(len(names))
        ],
        "categories": [{"id": 1, "name": "cone", "supercategory": "objects"}],
    }


def build_voc(*boxes, head="", extra=""):
    template = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(f"<object><name>cone</name>{template.format(*box)}{extra}</object>" for box in boxes)
    return f"<annotation>{head}{objects}</annotation>"


def build_short(*boxes, name="cone"):
    return {"classes": [name], "images": [{"file": "a.jpg", "boxes": [{"class": name, "box": box} for box in boxes]}]}


def build_labelme(*shapes, image="a.jpg"):
    keys = ("shape_type", "points", "group_id")
    return {"shapes": [{"label": "cone", **dict(zip(keys, item, strict=False))} for item in shapes], "imagePath": image}


def build_cvat(shapes, *subsets):
    images = (f'<image name="a.jpg" subset="{item}" width="320">{shapes}</image>' for item in subsets or [""])
    return f"<annotations>{''.join(images)}</annotations>"


def build_task(address, **value):
    value = {"x": 31.25, "y": 25, "width": 25, "height": 100 / 3, "rectanglelabels": ["cone"]} | value
    result = {"type": "rectanglelabels", "original_width": 320, "original_height": 240, "value": value}
    return {"annotations": [{"result": [result]}], "data": {"image": address}}


CVAT_BOX = '<box label="cone" xtl="100" ytl="60" xbr="180" ybr="140"/>'
TWO_SPLITS = build_yolo("a") | build_yolo("a", images="images/val", labels="labels/val")
ROBOFLOW = build_yolo("a", images="train/images", labels="train/labels") | build_yolo(
    "a", images="valid/images", labels="valid/labels"
)
IMAGE_PATHS = "images/train/a.jpg", "images/val/a.jpg"

SPLIT_LAYOUTS = {
    "validation key": (
        TWO_SPLITS | {"d.yaml": NAMES + "train: images/train\nvalidation: .\\images\\val\\"},
        *IMAGE_PATHS,
    ),
    "names-only YAML": (TWO_SPLITS | {"d.yaml": NAMES}, *IMAGE_PATHS),
    "classes.txt": (TWO_SPLITS | {"classes.txt": "cone"}, *IMAGE_PATHS),
    "image lists": (
        TWO_SPLITS | {"a.names": "cone", "train.txt": f"./{IMAGE_PATHS[0]}", "valid.txt": f"/x/{IMAGE_PATHS[1]}"},
        *IMAGE_PATHS,
    ),
    "Roboflow YOLO": (
        ROBOFLOW | {"data.yaml": NAMES + "train: ../train/images\nval: ../valid/images", "README.roboflow.txt": "Hi"},
        "train/images/a.jpg",
        "valid/images/a.jpg",
    ),
    "Roboflow COCO": (
        {
            f"{split}/{name}": content
            for split in ("train", "valid", "test")
            for name, content in (("a.jpg", None), ("_annotations.coco.json", build_coco("a.jpg")))
        },
        "train/a.jpg",
        "valid/a.jpg",
    ),
    "Roboflow VOC": (
        {"train/a.jpg": None, "train/a.xml": build_voc(BOX), "test/a.jpg": None, "test/a.xml": build_voc(BOX)},
        "train/a.jpg",
        "test/a.jpg",
    ),
    "COCO 2017": (
        {"train2017/a.jpg": None, "val2017/a.jpg": None}
        | {
            f"annotations/{kind}_{split}2017.json": build_coco("a.jpg")
            for kind in ("instances", "captions")
            for split in ("train", "val")
        },
        "train2017/a.jpg",
        "val2017/a.jpg",
    ),
    "BCCD": (
        {"JPEGImages/a.jpg": None, "JPEGImages/b.jpg": None, "Annotations/a.xml": build_voc(BOX, [5, 5, 5, 5])}
        | {"Annotations/b.xml": build_voc(BOX), "test.csv": "filename,xmin"}
        | {f"ImageSets/Main/{name}.txt": stems for name, stems in (("train", "a"), ("val", "b"), ("trainval", "a\nb"))},
        "JPEGImages/a.jpg",
        "JPEGImages/b.jpg",
    ),
    "CVAT project": (
        {"images/Train/a.jpg": None, "images/Test/a.jpg": None}
        | {"annotations.xml": build_cvat(CVAT_BOX, "Train", "Test")},
        "images/Train/a.jpg",
        "images/Test/a.jpg",
    ),
}


@pytest.mark.parametrize("name", SPLIT_LAYOUTS)
def test_read_labels_split_argument_selects_split(name, tmp_path):
    files, training, held_out = SPLIT_LAYOUTS[name]
    write_tree(tmp_path, files)
    assert read_boxes(tmp_path) == {training: [BOX]}
    assert read_boxes(tmp_path, split="val") == {held_out: [BOX]}


def test_read_labels_explicit_split_path_overrides_argument(tmp_path):
    write_tree(tmp_path, SPLIT_LAYOUTS["BCCD"][0])
    assert list(read_boxes(tmp_path, "ImageSets/Main/val.txt")) == ["JPEGImages/b.jpg"]
    assert len(read_boxes(tmp_path, "Annotations", split="val")) == 2


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("train: images/train\nval_images: images/val", "no `val` entry, though .*images/val exists"),
        ("train: images/train\nval: ../valid/images", "valid/images, which is missing"),
        ("train: images/train\nval: images/val\nval: images/train", 'repeats the key "val"'),
    ],
)
def test_read_yolo_undeclared_validation_split_is_rejected(config, cause, tmp_path):
    with pytest.raises(RtiodError, match=cause):
        read_labels(write_tree(tmp_path, TWO_SPLITS | {"data.yaml": NAMES + config}), split="val")


@pytest.mark.parametrize(
    ("config", "directory"),
    [
        ("path: ../new\ntrain: images/train", "new"),
        ("path: {root}/new\ntrain: images/train", "new"),
        ("train: ../new/images/train", "new"),
        ("train: {root}/new/images/train", "new"),
        ("path: new\ntrain: [images/train]", None),  # it could mean either
        ("path: ../new", "new"),
        ("path: /home/other/set\ntrain: images/train", "project"),
        ("train: D:\\set\\images\\train", "project"),
    ],
)
def test_read_yolo_existing_path_takes_precedence(config, directory, tmp_path):
    files = {f"{item}/{name}": content for item in ("new", "project") for name, content in build_yolo("a").items()}
    write_tree(tmp_path, files | {"project/data.yaml": NAMES + config.format(root=tmp_path)})
    if not directory:
        with pytest.raises(RtiodError, match="could be"):
            read_boxes(tmp_path, "project/data.yaml")
    else:
        assert list(read_boxes(tmp_path, "project/data.yaml")) == [f"{directory}/images/train/a.jpg"]


def test_read_yolo_roboflow_paths_resolve_beside_config(tmp_path):
    config = NAMES + "train: ../train/images\nroboflow:\n  version: 1"
    write_tree(tmp_path, ROBOFLOW | {f"set/{name}": item for name, item in (ROBOFLOW | {"data.yaml": config}).items()})
    assert list(read_boxes(tmp_path, "set")) == ["set/train/images/a.jpg"]


ONE_BOX = {
    "label files named like lists": build_yolo("train.001", images=".", labels=".") | {"classes.txt": "cone"},
    "a label file called classes": build_yolo("classes") | {"data.yaml": NAMES + "train: images/train"},
    "a sixth column": {"a.jpg": None, "a.txt": LINE + " 0.93", "a.names": "cone"},
    "a label file with the image's suffix": {"a.jpg": None, "a.jpg.txt": LINE, "a.names": "cone"},
    "keypoints": {"a.jpg": None, "a.txt": LINE + " .4 .4 .5 .5", "d.yaml": NAMES + "kpt_shape: [2, 2]"},
    "capital directories": build_yolo("a", images="Images/x", labels="Labels/x")
    | {"d.yaml": NAMES + "train: Images/x"},
    "FiftyOne YOLO": build_yolo("a", images="data", labels="data") | {"images.txt": "data/a.jpg", "obj.names": "cone"},
    "other JSON beside the set": build_yolo("a")
    | {"a.names": "cone", "stats.json": {"classes": ["cone"], "images": 1}},
    "FiftyOne COCO": {"data/a.jpg": None, "labels.json": build_coco("a.jpg")},
    "FiftyOne VOC": {"data/a.jpg": None, "labels/a.xml": build_voc(BOX)},
    "Label Studio YOLO": {"images/a.jpg": None, "labels/0a1b2c3d-a.txt": LINE, "classes.txt": "cone"}
    | {"notes.json": {"categories": [{"id": 0, "name": "cone"}]}},
    "Label Studio JSON": {"a b.jpg": None, "b.jpg": None}
    | {"x.json": [build_task("/data/upload/1/0a1b2c3d-a%20b.jpg"), {"data": {"image": "b.jpg"}, "annotations": []}]},
    "COCO polygons": {
        "a.jpg": None,
        "x.json": build_coco("a.jpg", bbox=[], segmentation=[[100, 60, 180, 70, 150, 140]]),
    },
    "COCO dragged backwards": {"a.jpg": None, "x.json": build_coco("a.jpg", bbox=[180, 140, -80, -80])},
    "VOC dragged backwards": {"a.jpg": None, "a.xml": build_voc([180, 140, 100, 60])},
    "a stray XML that names another's image": {"a.jpg": None, "a.xml": build_voc(BOX)}
    | {"gone.xml": build_voc([1, 1, 9, 9], head="<filename>a.jpg</filename>")},
    "LabelMe rectangle": {
        "a.jpg": None,
        "a.json": build_labelme(("rectangle", [BOX[2:], BOX[:2]]), ("point", [[5, 5]])),
    },
    "LabelMe circle": {
        "pics/a.jpg": None,
        "j/x.json": build_labelme(("circle", [[140, 100], [140, 60]]), image="..\\pics\\a.jpg"),
    },
    "LabelMe group": {"a.jpg": None}
    | {
        "a.json": build_labelme(
            ("polygon", [[100, 60], [120, 60], [110, 90]], 0), ("polygon", [[150, 140], [180, 99]], 0)
        )
    },
    "CVAT polygon": {"a.jpg": None} | {"x.xml": build_cvat('<polygon label="cone" points="100,60;180,70;150,140"/>')},
    "CVAT ellipse": {"a.jpg": None}
    | {"x.xml": build_cvat('<ellipse label="cone" cx="140" cy="100" rx="40" ry="40"/>')},
}


@pytest.mark.parametrize("name", ONE_BOX)
def test_read_labels_tool_layouts_are_accepted(name, tmp_path):
    assert list(read_boxes(write_tree(tmp_path, ONE_BOX[name])).values()) == [[BOX]]


ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"


@pytest.mark.parametrize(
    "files",
    [
        {"x.json": build_coco("a.jpg", bbox=[80, 110, 160, 20], attributes={"rotation": 90.0})},
        {"a.xml": build_voc([80, 110, 240, 130], extra=ROTATION)},
        {"x.xml": build_cvat('<box label="a" xtl="80" ytl="110" xbr="240" ybr="130" rotation="90"/>')},
        {"x.json": [build_task("a.jpg", x=170 / 3.2, y=40 / 2.4, width=50, height=20 / 2.4, rotation=90)]},
    ],
)
def test_read_labels_rotated_box_gives_bounds(files, tmp_path):
    assert read_boxes(write_tree(tmp_path, files | {"a.jpg": None})) == {"a.jpg": [[150, 40, 170, 200]]}


@given(st.floats(-720, 720), st.integers(1, 500), st.integers(1, 500))
def test_rotated_bounds_preserve_centre_and_area(degrees, width, height):
    left, top, right, bottom = compute_rotated_bounds((0, 0, width, height), degrees)
    np.testing.assert_allclose((left + right, top + bottom), (width, height), atol=1e-6)
    assert (right - left) * (bottom - top) >= width * height - 1e-6


def test_read_yolo_orphan_label_files_are_skipped_with_note(tmp_path, capsys):
    files = build_yolo(*range(20), "gone", "lost") | {"images/train/road.jpg": None, "images/train/sky.jpg": None}
    del files["images/train/gone.jpg"], files["images/train/lost.jpg"]
    write_tree(tmp_path / "coco128", files | {"README.txt": "128 images"})
    write_text(tmp_path / "coco128.yaml", NAMES + "path: ../datasets/coco128\ntrain: images/train\nval: images/train")
    for given_path in ("coco128.yaml", "coco128"):
        assert sorted(map(len, read_boxes(tmp_path, given_path).values())) == [0] * 2 + [1] * 20
        assert "gone.txt" in capsys.readouterr().err


@pytest.mark.parametrize(
    "files",
    [
        {"labels/val/b.txt": LINE},
        {"images/train/b.xml": build_voc(BOX), "images/train/b.txt": "0 9 9 .1 .1"},
        {"images/train/b.json": {"regions": [1]}},
    ],
)
def test_read_yolo_image_with_unread_labels_is_not_negative(files, tmp_path):
    others = build_yolo(*range(12)) | {"images/train/b.jpg": None, "images/train/c.jpg": None}
    write_tree(tmp_path, others | files | {"data.yaml": NAMES + "train: images/train"})
    images = read_boxes(tmp_path, "data.yaml")
    assert "images/train/b.jpg" not in images
    assert images["images/train/c.jpg"] == []


def test_read_yolo_orphan_label_ignores_other_splits_image(tmp_path):
    write_tree(
        tmp_path, build_yolo("a") | {"labels/train/b.txt": LINE, "images/val/b.jpg": None, "classes.txt": "cone"}
    )
    assert read_boxes(tmp_path) == {"images/train/a.jpg": [BOX]}


def test_read_yolo_other_splits_images_are_not_negatives(tmp_path):
    files = (
        build_yolo("a")
        | build_yolo("b", images="images/val", labels="labels/val")
        | {"all/a.jpg": None, "all/b.jpg": None}
    )
    write_tree(tmp_path, files | {"data.yaml": NAMES + "train: images/train\nval: images/val"})
    assert read_boxes(tmp_path, images=tmp_path / "all") == {"all/a.jpg": [BOX]}


def test_split_list_equal_stems_are_resolved_by_directory(tmp_path):
    files = {"ImageSets/Main/train.txt": "mon/a\ntue/a", "ImageSets/Main/val.txt": "wed/a"}
    for day in ("mon", "tue", "wed"):
        files |= {f"JPEGImages/{day}/a.jpg": None, f"Annotations/{day}/a.xml": build_voc(BOX)}
    assert list(read_boxes(write_tree(tmp_path, files))) == ["JPEGImages/mon/a.jpg", "JPEGImages/tue/a.jpg"]


def test_read_yolo_class_ids_are_per_directory(tmp_path):
    files = build_yolo("a", images="mon", labels="mon") | build_yolo("a", images="tue", labels="tue")
    dataset = read_labels(write_tree(tmp_path, files | {"mon/classes.txt": "cone", "tue/classes.txt": "light\ncone"}))
    assert [dataset.classes[image.labels.item()].name for image in dataset.images] == ["cone", "light"]
    assert {path.name for path in dataset.files} == {"a.txt", "classes.txt"}


def test_read_labels_few_faults_are_skipped(tmp_path, capsys):
    names = [f"{number}.jpg" for number in range(24)]
    document = build_coco(*names)
    document["annotations"][2]["bbox"] = [300, 60, 60, 80]
    document["annotations"][3]["bbox"] = [900, 60, 80, 80]
    write_tree(tmp_path, dict.fromkeys(names[1:]) | {"1.jpg": "not an image", "x.json": document})
    images = read_boxes(tmp_path)
    assert images.pop("2.jpg") == [[300, 60, 320, 140]]
    assert images == {name: [BOX] for name in names[4:]}
    notes = capsys.readouterr().err
    assert all(f"{number}.jpg" in notes for number in range(4))


CONFIG = {"data.yaml": NAMES + "train: images/train"}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (build_yolo("a", labels="boxes/train") | CONFIG, "has no YOLO label files"),
        (
            build_yolo("a") | {"images/train/b.jpg": None, "labels/train/b.txt": "cone 1 2 3 4"} | CONFIG,
            "b.txt does not",
        ),
        (build_yolo("a") | {"images/train/a.txt": "0 .5 .5 .1 .1"} | CONFIG, "label a.jpg differently"),
        (build_yolo("a") | {"labels/train/a.txt": "0 140 100 80 80"} | CONFIG, "outside a.jpg.*fractions"),
        (
            build_yolo(*"abc")
            | {f"images/train/{n} copy.jpg": None for n in "de"}
            | {f"labels/train/{n}.txt": LINE for n in "de"}
            | CONFIG,
            "d.txt is missing",
        ),
        ({"a.jpg": None, "x.json": build_coco("day/a.jpg", "night/a.jpg")}, "both lead to"),
        ({"a.jpg": None, "x.json": build_short([100, 60, 80, 80])}, "not a width and a height"),
        ({"a.jpg": None, "a.xml": build_voc(*[[100, 60, 80, 80]] * 21)}, "swapped corners"),
        (
            {"a.jpg": None, "x.json": json.dumps(build_short(BOX)).replace('"boxes"', '"boxes": [], "boxes"')},
            'key "boxes"',
        ),
        ({"a.jpg": None, "x.json": build_short(BOX, name="x" * 201)}, "1 to 200 printable"),
        ({"a.jpg": None, "x.json": build_short(BOX, name="\x1b[32mcone")}, "1 to 200 printable"),
        ({"a.jpg": None, "a.json": build_labelme(("point", [[5, 5]]))}, "only points and lines"),
        ({"x.xml": "<annotations><track/></annotations>"}, "CVAT for images"),
        ({"x.jsonl": {"source": "drive.mp4", "detections": []}}, "frames of drive.mp4"),
    ],
)
def test_read_labels_systematic_faults_are_rejected(files, cause, tmp_path):
    with pytest.raises(RtiodError, match=cause):
        read_labels(write_tree(tmp_path, files))


RESULTS = {
    "out.jsonl": json.dumps({"source": "photos/a.jpg", "detections": [{"class": "=cone", "score": 0.9, "box": BOX}]})
    + '\n{"source": "photos/b.jpg", "detections": []}\n',
    "out.csv": "source,class,score,x1,y1,x2,y2\nphotos/a.jpg,'=cone,0.9,100,60,180,140\nphotos/b.jpg,,,,,,\n",
    "semicolons.csv": "x1;y1;x2;y2;Class;Source\n100,0;60;180;140;=cone;photos/a.jpg\n;;;;;photos/b.jpg\n;;;;;\n",
    "out.json": [{"file_name": "photos/a.jpg", "category_name": "=cone", "bbox": [100, 60, 80, 80], "score": 0.9}],
}


@pytest.mark.parametrize("name", RESULTS)
def test_read_results_paths_are_relative_to_working_directory(name, tmp_path, monkeypatch):
    monkeypatch.chdir(
        write_tree(tmp_path, {"photos/a.jpg": None, "photos/b.jpg": None, f"runs/1/{name}": RESULTS[name]})
    )
    negative = {} if name.endswith(".json") else {"photos/b.jpg": []}
    assert read_boxes(tmp_path, f"runs/1/{name}") == {"photos/a.jpg": [BOX]} | negative
    assert read_labels(tmp_path / "runs/1").classes[0].name == "=cone"


SPELLINGS = ["no\u00a0entry", "No  entry", "no entry\u200b", "no\tentry"]


def build_spellings(names):
    document = build_coco(*["a.jpg"] * len(names))
    document["categories"] = [
        {"id": index, "name": name, "supercategory": "road  signs"} for index, name in enumerate(names)
    ]
    for index, annotation in enumerate(document["annotations"]):
        annotation["category_id"] = index
    return {"a.jpg": None, "x.json": document}


def test_read_labels_whitespace_variants_are_one_class(tmp_path):
    dataset = read_labels(write_tree(tmp_path, build_spellings(SPELLINGS)))
    assert [(info.name, info.parents) for info in dataset.classes] == [("no entry", ("road signs",))]
    assert dataset.count_boxes() == [len(SPELLINGS)]


@given(st.lists(st.text("aÉß-", min_size=1), min_size=1), st.text(" \t\u00a0\u3000", min_size=1))
def test_clean_class_name_whitespace_variants_are_equal(words, gap):
    assert normalize_class_name(gap + gap.join(words)) == normalize_class_name(" ".join(words))
    assert clean_class_name(gap.join(words) + gap) == " ".join(words)


def test_read_stored_labels_names_are_verbatim(tmp_path):
    names = ["no entry", "no  entry", "stop"]
    dataset = read_stored_labels(write_tree(tmp_path, build_spellings(names)) / "x.json")
    stored = dataset.reindex_after(dataset.classes)
    assert [info.name for info in stored.classes] == names
    assert stored.count_boxes() == [1, 1, 1]


def test_read_stored_labels_missing_image_is_rejected(tmp_path):
    names = [f"{number}.jpg" for number in range(24)]
    with pytest.raises(RtiodError, match=r"0\.jpg is missing"):
        read_stored_labels(write_tree(tmp_path, dict.fromkeys(names[1:]) | {"x.json": build_coco(*names)}) / "x.json")


def test_formats_import_does_not_load_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, rtiod.data.formats; sys.exit('torch' in sys.modules)"], check=True
    )


@pytest.mark.parametrize(("split", "expected"), [("train", ["-a", "b"]), ("val", ["c"])])
def test_read_mtsd_split_list_selects_images_and_ignores_other_sign(split, expected, tmp_path):
    bbox = {"xmin": 10, "ymin": 10, "xmax": 50, "ymax": 50}
    document = {"objects": [{"label": label, "bbox": bbox} for label in ("other-sign", "regulatory--stop--g1")]}
    files = {"splits/train.txt": "-a\nb\n", "splits/val.txt": "c\n"}
    for stem in ("-a", "b", "c"):
        files |= {f"images/{stem}.jpg": None, f"annotations/{stem}.json": document}
    write_tree(tmp_path, files)
    dataset = read_labels(tmp_path / f"splits/{split}.txt")
    assert [image.path.stem for image in dataset.images] == expected
    assert [info.name for info in dataset.classes] == ["regulatory--stop--g1"]
    assert dataset.count_boxes() == [len(expected)]
    assert dataset.images[0].crowd.tolist() == [True, False]
