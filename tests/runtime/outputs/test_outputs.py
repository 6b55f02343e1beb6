import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO

from rtiod import RtiodError
from rtiod_runtime.outputs.record_file import format_csv
from rtiod_runtime.serve import serve
from rtiod_runtime.utils.images import read_image, write_image
from rtiod_runtime.utils.output_paths import IMAGE_FILE, VIDEO_FILE, FileKind, OutputGuard, match_prefix
from rtiod_runtime.utils.text_rendering import render_text_mask
from support import parse_json_lines, run_failing, run_rtiod

REPORT = FileKind("a report", (".json", ""), match_prefix('{"checks"'))


def test_guard_alias_of_input_is_rejected(tmp_path):
    (video := tmp_path / "in/drive.mp4").parent.mkdir()
    video.write_text("frames")
    os.link(video, tmp_path / "hard.mp4")
    (tmp_path / "soft.mp4").symlink_to(video)
    for name in ("in/drive.mp4", "in/../in/drive.mp4", "hard.mp4", "soft.mp4"):
        with pytest.raises(RtiodError, match="both an input and an output"):
            OutputGuard([video]).claim(tmp_path / name, VIDEO_FILE)
    with pytest.raises(RtiodError, match="both an input and an output"):
        OutputGuard([video.parent]).claim(tmp_path / "hard.mp4", VIDEO_FILE)


@pytest.mark.parametrize("name", ["current", "update.json", "versions/0001/manifest.json", "versions/0001/new.json"])
def test_guard_model_file_is_rejected(name, tiny, tmp_path):
    (tmp_path / "link.json").symlink_to(tiny / name)
    for path in (tiny / name, tmp_path / "link.json"):
        with pytest.raises(RtiodError, match="files of the model"):
            OutputGuard().claim(path, REPORT)
    assert OutputGuard().claim(tiny / "seen.mp4", IMAGE_FILE, VIDEO_FILE) is VIDEO_FILE


def test_guard_file_of_other_kind_is_rejected(tmp_path):
    (path := tmp_path / "a.json").write_text('{"checks": []}')
    (guard := OutputGuard()).claim(path, REPORT)
    with pytest.raises(RtiodError, match="two outputs"):
        guard.claim(path, REPORT)
    path.write_text('{"images": []}')
    with pytest.raises(RtiodError, match="does not hold a report"):
        OutputGuard().claim(path, REPORT)
    with pytest.raises(RtiodError, match=r"end it in \.mp4 or \.mkv"):
        OutputGuard().claim(path, VIDEO_FILE)


def test_guard_url_is_rejected_without_its_password():
    with pytest.raises(RtiodError, match="--mqtt") as error:
        OutputGuard().claim(Path("mqtt://me:hunter2@broker/a.json"), REPORT)
    assert "hunter2" not in str(error.value)


def test_detect_label_file_as_output_is_kept(tiny, photo, tmp_path):
    files = {"a.json": '{"images": []}', "a.txt": "0 .5 .5 .1 .1", "a.csv": "file,class", "a.jsonl": '{"id": 1}\n'}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        assert "does not hold" in run_failing("detect", photo, "--model", tiny, "--out", tmp_path / name)
        assert (tmp_path / name).read_text() == content
        (tmp_path / name).unlink()
        for _ in range(2):
            run_rtiod("detect", photo, "--model", tiny, "--threshold", 0, "--out", tmp_path / name)


def test_serve_video_inside_source_directory_is_rejected(tiny, video, tmp_path):
    (tmp_path / "drive").mkdir()
    inside = shutil.copy(video, tmp_path / "drive/a.mp4")
    with pytest.raises(RtiodError, match="both an input and an output"):
        serve([str(inside.parent)], tiny, video=inside)


def test_save_name_collisions_keep_user_images(tiny, photo, tmp_path):
    images = [tmp_path / name for name in ("in/a.png", "in/b/a.png", "in/a-2.png", "in/c/A.png")]
    for image in images:
        image.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, image)
    (out := tmp_path / "out").mkdir()
    write_image(out / "a.jpg", np.zeros((8, 8, 3), np.uint8))
    for _ in range(2):
        run_rtiod("detect", *images, "--model", tiny, "--save", out)
        shapes = [read_image(path).shape for path in out.iterdir()]
        assert sorted(shapes) == [(8, 8, 3), *[read_image(photo).shape] * 4]


def test_detect_all_formats_hold_equal_boxes(model, photo, tmp_path):
    write_image(tmp_path / "7.png", np.zeros((64, 64, 3), np.uint8))
    images = [shutil.copy(photo, tmp_path / "000139.png"), tmp_path / "7.png"]
    for name in ("detections.jsonl", "detections.csv", "detections.json"):
        run_rtiod("detect", *images, "--model", model, "--out", tmp_path / name)
    detections = parse_json_lines((tmp_path / "detections.jsonl").read_text())[0]["detections"]
    *rows, empty = csv.DictReader((tmp_path / "detections.csv").read_text().splitlines())
    assert [(row["class"], float(row["y2"])) for row in rows] == [
        (record["class"], record["box"][3]) for record in detections
    ]
    assert (empty["source"], empty["class"]) == (str(images[1]), "")
    labels = COCO()
    labels.dataset = {"info": {}, "images": [{"id": 139}], "categories": [], "annotations": []}
    labels.createIndex()
    results = labels.loadRes(str(tmp_path / "detections.json")).anns.values()
    assert [record["category_name"] for record in results] == [record["class"] for record in detections] != []
    np.testing.assert_allclose(
        [record["bbox"][1] + record["bbox"][3] for record in results], [float(r["y2"]) for r in rows], atol=0.02
    )


def test_format_csv_formula_is_escaped():
    assert format_csv([["=1+1", "@x", "a,b", -3.5]]) == "'=1+1,'@x,\"a,b\",-3.5\r\n"


@pytest.mark.parametrize("names", ["停止", "まれ", "정지", "Στ", "रक", "หย", "قف", "עצ"])
def test_render_text_other_scripts_have_distinct_glyphs(names, monkeypatch):
    monkeypatch.setenv("PATH", "")  # none of the system's fonts
    shapes = [render_text_mask(letter, 20) for letter in (*names, "?", "\U0010fffd")]
    assert len({shape.tobytes() for shape in shapes}) == 4
