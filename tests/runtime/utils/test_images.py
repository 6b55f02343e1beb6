import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from rtiod import RtiodError
from rtiod_runtime.utils.images import read_image, read_image_size

BLOCKS = np.kron(np.arange(0, 240, 40, np.uint8).reshape(2, 3), np.ones((32, 32), np.uint8))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".avif"])
def test_read_image_any_format_applies_orientation(suffix, orientation, tmp_path):
    image = Image.fromarray(BLOCKS).convert("RGB")
    (exif := image.getexif())[ExifTags.Base.Orientation] = orientation
    expected = np.asarray(ImageOps.exif_transpose(image))
    image.save(path := tmp_path / f"image{suffix}", exif=exif.tobytes())
    np.testing.assert_allclose(read_image(path), expected, atol=20)
    assert read_image_size(path) == expected.shape[1::-1]
    assert read_image(path, 2).shape[:2] == (expected.shape[0] // 2, expected.shape[1] // 2)


@pytest.mark.parametrize("suffix", [".jpg", ".avif"])
def test_read_image_truncated_file_raises(suffix, tmp_path):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / f"image{suffix}")
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(RtiodError, match=f"image{suffix}"):
        read_image(path)
