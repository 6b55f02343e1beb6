import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rtiod import RtiodError
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.images import read_image, read_image_size


@given(st.integers(40, 1500), st.integers(40, 1500), st.sampled_from(["letterbox", "stretch", "contain"]))
def test_map_boxes_to_frame_any_fit_inverts_prepare_input(width, height, fit):
    preprocessing = Preprocessing(width=320, height=192, fit=fit)
    frame = np.zeros((height, width, 3), np.uint8)
    box = np.array((width // 4, height // 3, width * 3 // 4, height - 2))
    frame[box[1] : box[3], box[0] : box[2]] = 255
    image = preprocessing.prepare_input(frame)
    assert image.shape == (192, 320, 3)
    x, y, w, h = cv2.boundingRect((image[..., 0] > 127).astype(np.uint8))
    restored = preprocessing.map_boxes_to_frame(np.array([(x, y, x + w, y + h)]), width, height)[0]
    assert (np.abs(restored - box) <= 1 + np.tile(1 / preprocessing.compute_scale(width, height), 2)).all()


@given(st.integers(1, 900), st.integers(1, 900))
def test_prepare_input_stretch_equals_pillow(width, height):
    frame = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    stretched = Preprocessing(width=320, height=192, fit="stretch").prepare_input(frame)
    expected = Image.fromarray(frame).resize((320, 192), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(stretched.astype(int), expected, atol=1)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_read_image_exif_rotation_is_applied(suffix, tmp_path):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(path := tmp_path / f"straße{suffix}", exif=exif)
    assert read_image_size(path) == (32, 64)
    assert np.abs(read_image(path).astype(int) - upright).mean() < 2


@pytest.mark.parametrize(
    "pixels",
    [np.full((8, 9), 200, np.uint8), np.full((8, 9, 4), 200, np.uint8), np.full((8, 9, 3), 200 * 257, np.uint16)],
)
def test_read_image_grey_alpha_or_16_bit_returns_8_bit_bgr(pixels, tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), pixels)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), np.full((8, 9, 3), 200, np.uint8))


def test_read_image_oversized_header_raises(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 12000 12000 255\n")
    with pytest.raises(RtiodError, match="pixels"):
        read_image(tmp_path / "a.ppm")


def test_prepare_input_content_size_pads_with_pad_color():
    preprocessing = Preprocessing(width=128, height=96, fit="contain", content_size=(100, 80), pad_color=(1, 2, 3))
    expected = np.full((96, 128, 3), (1, 2, 3), np.uint8)
    expected[:66, :100] = 255
    np.testing.assert_array_equal(preprocessing.prepare_input(np.full((200, 300, 3), 255, np.uint8)), expected)
    assert Preprocessing.model_validate_json(preprocessing.model_dump_json()) == preprocessing


def test_model_dump_default_padding_adds_no_key():
    assert list(Preprocessing(width=64, height=64).model_dump()) == ["width", "height", "fit", "mean", "std"]
