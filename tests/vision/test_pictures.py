import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.demo import SCENE
from ulna import InputError, vision

PIXELS = np.zeros((16, 32, 3), np.uint8)
PIXELS[:, :16], PIXELS[:, 16:] = (200, 30, 60), (10, 120, 250)
PICTURE = Image.fromarray(PIXELS)


def reopened(picture, path, **options):
    picture.save(path, **options)
    return np.asarray(vision.open_picture(path))


@pytest.mark.parametrize(
    ("mode", "name"),
    [("RGB", "a.PNG"), ("RGBA", "a.png"), ("CMYK", "a.tif"), ("RGB", "a.webp"), ("RGB", "zwölf Äpfel 猫.bmp")],
)
def test_each_mode_and_name_gives_the_same_pixels(tmp_path, mode, name):
    assert np.array_equal(reopened(PICTURE.convert(mode), tmp_path / name, lossless=True), PIXELS)


def test_a_palette_gives_its_colours(tmp_path):
    assert np.array_equal(reopened(PICTURE.quantize(2), tmp_path / "a.gif"), PIXELS)


@pytest.mark.parametrize(("dtype", "name"), [("u1", "a.png"), ("<u2", "a.png"), (">u2", "a.tif"), ("<u2", "a.pgm")])
def test_grey_keeps_its_brightness_at_any_depth(tmp_path, dtype, name):
    stored = (PIXELS[..., 0].astype(int) * (np.iinfo(dtype).max // 255)).astype(dtype)
    assert np.array_equal(reopened(Image.fromarray(stored), tmp_path / name), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_pixels_with_no_set_range_are_refused(tmp_path, dtype):
    with pytest.raises(InputError, match="8 or 16 bits"):
        reopened(Image.fromarray(PIXELS[..., 0].astype(dtype)), tmp_path / "a.tif")


def test_bytes_are_a_picture_and_other_types_are_named():
    assert vision.open_picture(SCENE.read_bytes()) == vision.open_picture(SCENE)
    with pytest.raises(InputError, match="not NoneType"):
        vision.open_picture(None)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    found = reopened(PICTURE.rotate(90, expand=True), tmp_path / "a.JPG", exif=exif, quality=100, subsampling=0)
    np.testing.assert_allclose(found, PIXELS.astype(int), atol=2)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white(tmp_path, mode):
    picture = Image.new(mode, (2, 2), 0)
    assert (reopened(picture, tmp_path / "a.png", **({"transparency": 0} if mode == "P" else {})) == 255).all()


def test_arrays_of_any_strides_are_pictures():
    assert np.array_equal(vision.open_picture(PIXELS[::-1, :, ::-1]), PIXELS[::-1, :, ::-1])
    with pytest.raises(InputError, match=r"uint8.*not float32\[16, 32, 3\]"):
        vision.open_picture(PIXELS.astype(np.float32))


@pytest.mark.parametrize(
    ("data", "cause"),
    [(None, "No such file"), (b"", "not in a picture format"), (SCENE.read_bytes()[:2000], "truncated")],
    ids=["missing", "empty", "truncated"],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, data, cause):
    if data is not None:
        (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(InputError, match=rf"bad\.jpg.*{cause}"):
        vision.open_picture(tmp_path / "bad.jpg")
