import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtiod.data.collage import CollageSampler
from rtiod.data.dataset import LabelledImage
from rtiod.data.formats import read_labels
from rtiod.data.mosaic import MosaicSampler, ObjectPool
from rtiod.data.views import IGNORE, View, ViewCache
from rtiod_runtime.model_store.preprocessing import Preprocessing

PREPROCESSING = Preprocessing(width=640, height=384)


def draw_marked_image():
    """One object on grey: red on its left, blue on its right."""
    pixels = np.full((384, 640, 3), 114, np.uint8)
    pixels[150:190, 300:320], pixels[150:190, 320:340] = (0, 0, 255), (255, 0, 0)
    return LabelledImage.from_array(pixels, (300, 150, 340, 190), [0])


def measure_redness(view):
    for left, top, right, bottom in view.xyxy[view.labels != IGNORE].round().astype(int):
        middle = view.pixels[(top + bottom) // 2, left:right].astype(int)
        redness = middle[:, 2] - middle[:, 0]
        yield redness[len(redness) // 8], redness[-1 - len(redness) // 8]


@given(st.sampled_from([MosaicSampler, CollageSampler]), st.integers(0, 10**6))
def test_canvas_keeps_boxes_on_unflipped_objects(sampler_type, seed):
    view = sampler_type([ObjectPool([draw_marked_image()])], PREPROCESSING, (384, 384)).sample_canvas(
        np.random.default_rng(seed)
    )
    assert all(left > 40 and right < -40 for left, right in measure_redness(view))


@given(st.integers(0, 10**6))
def test_collage_pastes_single_object_image_through_its_alpha(seed):
    pixels = np.zeros((200, 300, 3), np.uint8)
    pixels[:, :150], pixels[:, 150:], pixels[:40] = (0, 0, 255), (255, 0, 0), (0, 255, 0)
    alpha = np.where(np.arange(200) < 60, 0, 255).astype(np.uint8)[:, None].repeat(300, 1)
    single_object = replace(LabelledImage.from_array(pixels, (0, 0, 300, 200), [0]), is_single_object=True, alpha=alpha)
    view = CollageSampler([ObjectPool([single_object])], PREPROCESSING, (224, 224)).sample_canvas(
        np.random.default_rng(seed)
    )
    sides = list(measure_redness(view))
    assert sides
    assert all(left > 40 and right < -40 for left, right in sides)
    assert (view.pixels[..., 1].astype(int) - view.pixels[..., 0]).max() < 100


def test_collage_preserves_size_of_large_objects():
    image = LabelledImage.from_array(np.zeros((384, 640, 3), np.uint8), [(0, 0, 250, 250), (400, 0, 430, 30)], [0, 1])
    collages = CollageSampler([ObjectPool([image])], PREPROCESSING, (320, 320))
    views = [collages.sample_canvas(np.random.default_rng(seed)) for seed in range(30)]
    widths = np.concatenate([np.diff(view.xyxy[view.labels == 0, ::2])[:, 0] for view in views])
    assert widths.max() > 250
    assert widths.min() < 100


def test_mosaic_with_flip_has_both_orientations():
    mosaics = MosaicSampler([ObjectPool([draw_marked_image()])], PREPROCESSING, (384, 384), flip=True)
    sides = [pair for seed in range(4) for pair in measure_redness(mosaics.sample_canvas(np.random.default_rng(seed)))]
    assert {(left > 0, right > 0) for left, right in sides} == {(True, False), (False, True)}


def test_view_cache_decodes_crowded_frame_once(monkeypatch):
    boxes = [(x, 100, x + 30, 130) for x in range(0, 600, 60)]
    image, reads = LabelledImage.from_array(np.zeros((384, 640, 3), np.uint8), boxes, [0] * len(boxes)), []
    monkeypatch.setattr(
        ViewCache, "load_frame", lambda _, own: reads.append(own) or View(own.pixels, own.xyxy, own.labels)
    )
    cache = ViewCache(PREPROCESSING)
    assert {tuple(np.diff(cache.load_window(image, index)[1][::2])) for index in range(len(boxes))} == {(30,)}
    assert len(reads) == 1


def test_mosaic_uses_images_without_boxes_as_background():
    green = LabelledImage.from_array(np.full((384, 640, 3), (0, 255, 0), np.uint8), [], [])
    mosaics = MosaicSampler([ObjectPool([draw_marked_image(), green])], PREPROCESSING, (384, 384))
    pixels = np.stack([mosaics.sample_canvas(np.random.default_rng(seed)).pixels for seed in range(8)]).astype(int)
    assert (pixels[..., 1] - pixels[..., 0] > 80).mean() > 0.05


def test_mosaic_with_many_images_has_bounded_memory(labels, monkeypatch):
    monkeypatch.setattr("rtiod.data.views._WINDOW_BYTES", 64 << 20)
    images = [replace(image) for image in read_labels(labels).images * 2000]  # 37 GB, if all were decoded
    mosaics = MosaicSampler([ObjectPool(images)], Preprocessing(width=960, height=576), (512, 512))
    tracemalloc.start()
    for seed in range(25):
        mosaics.sample_canvas(np.random.default_rng(seed))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 150 << 20


@pytest.mark.parametrize("sampler_type", [MosaicSampler, CollageSampler])
def test_sampler_after_pickling_gives_same_canvas(sampler_type):
    sampler = sampler_type([ObjectPool([draw_marked_image()])], PREPROCESSING, (384, 384))
    expected = sampler.sample_canvas(np.random.default_rng(0))
    assert np.array_equal(
        pickle.loads(pickle.dumps(sampler)).sample_canvas(np.random.default_rng(0)).pixels, expected.pixels
    )
