import numpy as np
import pytest

import rtiod
from rtiod import Detector, RtiodError
from teaching import render_signs

IMAGE = np.zeros((60, 80, 3), np.uint8)


def test_teach_rgb_array_counts_its_boxes(model, frames):
    pixels = frames[0].read()
    detections = Detector(model)(pixels)
    report = rtiod.teach(pixels[..., ::-1], detections.xyxy, detections.names, model, channel_order="rgb")
    assert (report.version, report.reason) == (2, None)
    assert {row.name for row in report.rows if row.taught} == set(detections.names)
    assert sorted(Detector(model)(pixels).names) == sorted(detections.names)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGE, [1, 2, 3], "cone"), r"shape \[N, 4\]"),
        ((IMAGE, [[0.1, 0.1, 0.5, 0.5]], "cone"), "xyxy in pixels"),
        ((IMAGE, [[0, 0, np.nan, 9]], "cone"), "xyxy in pixels"),
        ((IMAGE, "box", "cone"), "not numbers"),
        ((IMAGE, [], "cone"), "at least one box"),
        ((IMAGE, [0, 0, 9, 9], ["cone", "bin"]), "one name for each box"),
        ((IMAGE, [0, 0, 9, 9], 7), "names=7"),
        (([IMAGE, IMAGE], [[[0, 0, 9, 9]]], "cone"), "2 entries"),
        ((IMAGE.astype(float), [0, 0, 9, 9], "cone"), "uint8"),
    ],
)
def test_teach_invalid_argument_raises_rtiod_error(arguments, message, tmp_path):
    with pytest.raises(RtiodError, match=message):
        rtiod.teach(*arguments, tmp_path / "model")


@pytest.mark.parametrize("arguments", [{"new_classes": 3}, {"new_classes": "x" * 5000}, {"minutes": "soon"}])
def test_learn_invalid_argument_raises_rtiod_error(arguments, tmp_path):
    with pytest.raises(RtiodError):
        rtiod.learn(model=tmp_path / "model", **arguments)


@pytest.mark.parametrize("name", ["پیاده\u200cرو", "worker 👷\u200d♀️"])
def test_teach_name_with_joiner_is_accepted(name, model):
    frame = render_signs(["flood"])
    rtiod.teach(frame.read(), frame.xyxy, name, model)
    assert Detector(model)(frame.read()).names == [name]


@pytest.mark.parametrize("shape", [(60, 80), (60, 80, 4)])
def test_draw_accepts_every_array_that_detector_accepts(shape, tiny):
    image = np.zeros(shape, np.uint8)
    assert Detector(tiny)(image).draw(image).shape == (60, 80, 3)
