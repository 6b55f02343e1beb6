import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from label_writers import write_darknet, write_mtsd, write_short, write_ultralytics, write_voc
from rtiod import RtiodError
from rtiod.data.formats import read_labels
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.images import read_image
from support import DATA, build_command, find_program, needs_data, run_cli, run_failing, run_rtiod


@pytest.fixture
def labels_copy(labels, tmp_path):
    return shutil.copytree(labels.parent, tmp_path / "données") / labels.name


def edit_json(path, edit):
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))
    return path


def map_field(section, key, change):
    def edit(document):
        for entry in document[section]:
            entry[key] = change(entry[key])

    return edit


def list_boxes(dataset):
    names = [info.name for info in dataset.classes]
    return [([names[label] for label in image.labels], image.xyxy.tolist()) for image in dataset.images]


def assert_equal_datasets(dataset, expected, pixels=0.01):
    def list_rows(item):
        rows = (
            (image.path.stem, item.classes[label].name.casefold(), box)
            for image in item.images
            for label, box in zip(image.labels, image.xyxy.round(2).tolist(), strict=True)
        )
        return sorted(rows, key=lambda row: (*row[:2], np.round(row[2]).tolist()))

    assert len(dataset.images) == len(expected.images)
    assert [row[:2] for row in list_rows(dataset)] == [row[:2] for row in list_rows(expected)]
    np.testing.assert_allclose(
        [row[2] for row in list_rows(dataset)], [row[2] for row in list_rows(expected)], atol=pixels
    )


def renumber_categories(document):
    map_field("categories", "id", lambda number: 90 - 7 * number)(document)
    map_field("annotations", "category_id", lambda number: 90 - 7 * number)(document)


@pytest.mark.parametrize(
    "edit",
    [
        renumber_categories,
        map_field("annotations", "bbox", lambda box: [str(value) for value in box]),
        map_field("annotations", "image_id", str),
        map_field("annotations", "category_id", float),
        map_field("categories", "name", lambda name: f" {name} "),
        map_field("images", "file_name", str.upper),
        map_field("images", "file_name", lambda name: name.replace("/", "\\")),
        map_field("images", "file_name", lambda name: "C:\\Users\\me\\" + name),
        map_field("images", "file_name", lambda name: "/home/other/" + name),
        lambda document: document["categories"].append({"id": 77, "name": "placeholder"}),
    ],
)
def test_read_coco_benign_variations_give_equal_dataset(edit, labels, labels_copy):
    assert list_boxes(read_labels(edit_json(labels_copy, edit))) == list_boxes(read_labels(labels))


def test_read_coco_bom_and_crlf_are_accepted(labels, labels_copy):
    labels_copy.write_text(json.dumps(json.loads(labels.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert list_boxes(read_labels(labels_copy)) == list_boxes(read_labels(labels))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (map_field("annotations", "bbox", lambda b: [b[0], b[1], b[0] + b[2], b[1] + b[3]]), "two corners"),
        (map_field("annotations", "bbox", lambda box: [value / 1000 for value in box]), "in pixels"),
        (map_field("annotations", "bbox", lambda box: [*box[:2], 0, 5]), "empty"),
        (map_field("annotations", "bbox", lambda box: [float("nan")] * 4), "finite"),
        (map_field("annotations", "category_id", lambda _: 99), "category 99"),
        (map_field("annotations", "image_id", lambda _: 99), "image 99"),
        (map_field("images", "id", lambda _: 0), "used twice"),
        (map_field("images", "width", lambda _: 100), "listed as 100"),
        (map_field("images", "file_name", lambda _: "gone.jpg"), "gone.jpg is missing"),
        (lambda document: document.pop("categories"), "categories"),
    ],
)
def test_read_coco_invalid_file_reports_cause(edit, cause, labels_copy):
    with pytest.raises(RtiodError, match=rf"known\.json.*{cause}"):
        read_labels(edit_json(labels_copy, edit))


def test_read_labels_truncated_image_is_rejected(labels_copy):
    image = read_labels(labels_copy).images[3].path
    image.write_bytes(image.read_bytes()[:9000])
    with pytest.raises(RtiodError, match=r"00003\.jpg is truncated"):
        read_labels(labels_copy)


def test_downscale_large_image_scales_boxes(labels):
    whole = read_labels(labels).images[0]
    reduced = whole.downscale_for(Preprocessing(width=224, height=128))
    assert reduced.read().shape == (reduced.height, reduced.width, 3) == (135, 240, 3)
    np.testing.assert_array_equal(reduced.xyxy * 4, whole.xyxy)


def test_reindex_class_names_ignore_case(labels):
    original = read_labels(labels)
    merged = original.reindex_after([ClassInfo(name="cone"), ClassInfo(name="Keep Right")])
    assert [info.name for info in merged.classes] == ["cone", "Keep Right", "stop", "speed limit 50"]
    np.testing.assert_array_equal(merged.images[0].labels, np.array([2, 3, 1])[original.images[0].labels])


@needs_data
@pytest.mark.parametrize(
    "export", ["coco_cvat", "coco_other/instances_v2.json", "voc", "yolo_darknet", "yolo_darknet/obj_train_data"]
)
def test_read_labels_real_exports_agree(export, model):
    root = DATA / "formats/voc100"
    counts = json.loads(
        run_rtiod(
            "check", root / export, "--json", "--model", model, *["--images", root / "images"] * ("obj" in export)
        )
    )
    assert (counts["images"], counts["boxes"], counts["classes"]) == (100, 273, 20)
    assert_equal_datasets(read_labels(root / export, root / "images"), read_labels(root / "voc"), pixels=1.01)


@needs_data
def test_read_coco_roboflow_placeholder_is_not_a_class():
    path = DATA / "formats/roboflow_coco/_annotations.coco.json"
    placeholder = json.loads(path.read_text())["categories"][0]["name"]
    assert placeholder not in [info.name for info in read_labels(path).classes]


WRITERS = {
    "ultralytics": write_ultralytics,
    "darknet": write_darknet,
    "voc": write_voc,
    "mtsd": write_mtsd,
    "short": write_short,
}


@pytest.fixture(scope="module")
def reference(labels):
    """The dataset of `labels`, with the first image's boxes removed."""
    dataset = read_labels(labels)
    first, *others = dataset.images
    negative = replace(first, xyxy=first.xyxy[:0], labels=first.labels[:0], crowd=first.crowd[:0])
    return replace(dataset, images=[negative, *others])


@pytest.mark.parametrize("format_name", WRITERS)
def test_read_labels_all_formats_give_equal_dataset(format_name, reference, tmp_path):
    label_path = WRITERS[format_name](root := tmp_path / "Straße 1", reference)
    assert_equal_datasets(read_labels(label_path), reference)
    for path in root.rglob("*.*"):
        if path.suffix != ".jpg":
            path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7\xff")
    assert_equal_datasets(read_labels(root), reference)


@pytest.mark.parametrize("format_name", ["voc", "mtsd", "short", "darknet"])
def test_read_labels_images_option_locates_missing_images(format_name, reference, tmp_path):
    label_path = WRITERS[format_name](tmp_path / "a/set", reference)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for path in list((tmp_path / "a").rglob("*.jpg")):
        path.rename(elsewhere / path.name)
    status, listed, message = run_cli("check", label_path)
    assert status == 1
    assert len(listed.splitlines()) == len(reference.images)
    assert "--images" in message
    assert_equal_datasets(read_labels(label_path, elsewhere), reference)


@pytest.mark.parametrize(
    ("format_name", "pattern", "old", "new", "cause"),
    [
        ("ultralytics", "00001.txt", r"0\.", "0,", "decimal points"),
        ("ultralytics", "00001.txt", r"^\d", "7", "class 7, which has no name"),
        ("ultralytics", "00001.txt", r"\n", " 1 2 3\n", "has the line"),
        ("ultralytics", "data.yaml", "images/train", "gone/away", "which is missing"),
        ("voc", "00001.xml", "<width>960", "<width>100", "listed as 100"),
        ("voc", "00001.xml", "</annotation>", "", "not plain XML"),
        ("voc", "00001.xml", "<annotation>", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>', "not plain XML"),
        ("mtsd", "00001.json", '"objects"', "", "00001.json is not JSON"),
        ("short", "signs.json", '"boxes"', '"boxs"', "boxs"),
        ("short", "signs.json", '"class": "stop"', '"class": "stpo"', "'stpo', which is not listed"),
    ],
)
def test_read_labels_invalid_file_reports_cause(format_name, pattern, old, new, cause, reference, tmp_path):
    label_path = WRITERS[format_name](tmp_path, reference)
    (path,) = tmp_path.rglob(pattern)
    path.write_text(re.sub(old, new, path.read_text()))
    with pytest.raises(RtiodError, match=cause):
        read_labels(label_path)


def test_read_yolo_yaml_keywords_stay_names(reference, tmp_path):
    config = write_ultralytics(tmp_path, reference)
    config.write_text("train: gone\nval: ../images/train\nnames: [no, off, 30]")
    assert [info.name for info in read_labels(config, split="val").classes] == ["no", "off", "30"]


def test_read_mtsd_panorama_seam_gives_crowd_regions(reference, tmp_path):
    path = write_mtsd(tmp_path, reference) / "00000.json"
    left, right = ({"xmin": x, "ymin": 5, "xmax": x + 10, "ymax": 25} for x in (950, 0))
    seam = {**left, "xmax": 10, "cross_boundary": {"left": left, "right": right}}
    path.write_text(json.dumps({"objects": [{"label": "warning--kangaroo--g1", "bbox": seam}]}))
    dataset = read_labels(path)
    assert dataset.images[0].crowd.tolist() == [True, True]
    assert dataset.classes[0].parents == ("warning", "kangaroo")


def test_read_coco_corner_boxes_are_detected_by_area(photo, tmp_path):
    box = {"image_id": 1, "category_id": 1, "bbox": [100, 100, 140, 150], "area": 2000}
    document = {
        "images": [{"id": 1, "file_name": str(photo)}],
        "categories": [{"id": 1, "name": "a"}],
        "annotations": [box],
    }
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert "two corners" in run_failing("check", tmp_path / "a.json")


def test_discover_several_datasets_is_rejected(labels_copy):
    shutil.copy(labels_copy, labels_copy.with_name("test.json"))
    assert "several sets" in run_failing("check", labels_copy.parent)


@pytest.mark.parametrize("kind", ["rotated", "grey", "rgba", "16-bit"])
def test_read_labels_camera_image_variants_are_accepted(kind, frames, tmp_path):
    grey = frames[0].read()[..., 1]
    path, exif = tmp_path / f"a.{'jpg' if kind == 'rotated' else 'png'}", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6 if kind == "rotated" else 1
    pixels = {
        "rotated": np.rot90(grey),
        "grey": grey,
        "rgba": np.dstack([grey] * 3 + [grey | 255]),
        "16-bit": grey * np.uint16(257),
    }
    Image.fromarray(pixels[kind]).save(path, exif=exif, quality=98)
    document = {"classes": ["a"], "images": [{"file": path.name, "boxes": [{"class": "A", "box": [900, 5, 965, 50]}]}]}
    (tmp_path / "a.json").write_text(json.dumps(document))
    (image,) = read_labels(tmp_path / "a.json").images
    assert image.xyxy.tolist() == [[900, 5, 960, 50]]
    assert np.abs(image.read().astype(int) - grey[..., None]).mean() < 1


def test_check_small_objects_are_counted_and_drawn(labels_copy, model, tmp_path):
    edit_json(labels_copy, lambda document: document["annotations"][0].update(bbox=[5, 5, 4, 4]))
    counts = json.loads(run_rtiod("check", labels_copy, "--json", "--model", model, "--sheet", tmp_path / "sheet.png"))
    assert sum(counts["too_small"].values()) == 1
    assert read_image(tmp_path / "sheet.png").shape == (3 * 160, 1600, 3)


def test_read_results_detect_output_round_trips(photo, model, tmp_path):
    expected = json.loads(run_rtiod("detect", photo, "--model", model))["detections"]
    assert expected
    for name in ("lines.txt", "rows.csv", "coco.json"):
        run_rtiod("detect", photo, "--model", model, "--out", tmp_path / name)
        ((names, xyxy),) = list_boxes(read_labels(tmp_path / name))
        assert names == [item["class"] for item in expected]
        np.testing.assert_allclose(xyxy, [item["box"] for item in expected], atol=0.02)


def test_check_sheet_over_input_is_rejected(labels_copy, tiny):
    image = read_labels(labels_copy).images[0].path
    os.link(labels_copy, link := labels_copy.with_name("labels.jpg"))
    before = image.read_bytes(), labels_copy.read_bytes()
    for sheet in (image, link):
        assert "an input" in run_failing("check", labels_copy, "--model", tiny, "--sheet", sheet)
    assert (image.read_bytes(), labels_copy.read_bytes()) == before


def write_oversized_image(directory):
    Image.new("1", (12000, 12000)).save(directory / "a.png")
    return json.dumps({"classes": [], "images": [{"file": "a.png"}]})


def build_yaml_bomb(_directory):
    levels = [f"l{level + 1}: &l{level + 1} [{', '.join([f'*l{level}'] * 10)}]" for level in range(12)]
    return "\n".join(["l0: &l0 x", *levels, "names: *l12", "train: *l12"])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", write_oversized_image, "pixels"),
        ("a.json", None, "over 1024 MB"),
        ("a.json", lambda _: '{"a":' * 100_000, "recursion"),
        ("a.json", lambda _: json.dumps({"classes": list(range(200_000)), "images": []}), "at most 5000"),
        ("a.yaml", lambda _: "[" * 100_000, "not YAML"),
        ("a.yaml", build_yaml_bomb, "names"),
        ("a.xml", lambda _: "<a>" * 3_000_000, "over 8 MB"),
    ],
)
def test_read_labels_oversized_input_is_rejected_cheaply(name, content, cause, tmp_path):
    with (tmp_path / name).open("w") as file:
        file.write(content(tmp_path)) if content else file.truncate(3 << 30)
    capped = [find_program("prlimit"), f"--data={700 << 20}", "--cpu=10", *build_command("check", tmp_path / name)]
    (line,) = subprocess.run(capped, capture_output=True, text=True).stderr.splitlines()
    assert line.startswith("Error: ")
    assert cause in line


def test_check_unencodable_class_name_is_escaped(photo, model, tmp_path):
    boxes = [{"class": "Straße", "box": [10, 10, 60, 60]}]
    path = tmp_path / "signs.json"
    path.write_text(json.dumps({"classes": ["Straße"], "images": [{"file": str(photo), "boxes": boxes}]}))
    arguments = build_command("check", path, "--model", model)
    assert rb"Stra\xdfe" in subprocess.check_output(arguments, env=os.environ | {"PYTHONIOENCODING": "ascii"})
