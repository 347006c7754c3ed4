import numpy as np
import pytest
from PIL import Image

from cupynn.apps.files import FitError, blaming
from cupynn.apps.image.picture import read_picture, write_png

RGBA = np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)
DEEP = np.random.default_rng(1).integers(0, 65536, (5, 7, 1), np.uint16)
INDICES = RGBA[..., 0] % 7


def image(values):
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def palette(**info):
    result = Image.fromarray(INDICES)
    result.putpalette(RGBA[0, :, :3].tobytes())
    result.info.update(info)
    return result


PICTURES = {
    "rgb.bmp": (image(RGBA[..., :3]), RGBA[..., :3]),
    "rgba.png": (image(RGBA), RGBA),
    "opaque.png": (image(RGBA[..., :3]).convert("RGBA"), RGBA[..., :3]),
    "grey.pgm": (image(RGBA[..., :1]), RGBA[..., :1]),
    "grey alpha.png": (image(RGBA[..., :2]), RGBA[..., :2]),
    "bits.png": (image(RGBA[..., :1] > 99), np.uint8(255) * (RGBA[..., :1] > 99)),
    "palette.gif": (palette(), RGBA[0, INDICES, :3]),
    "palette alpha.png": (palette(transparency=RGBA[0, :, 3].tobytes()), RGBA[0, INDICES]),
    "cmyk.tif": (image(RGBA[..., :3]).convert("CMYK"), RGBA[..., :3]),
    "deep.png": (image(DEEP), DEEP),
    "deep.pgm": (image(DEEP.astype(np.int32)), DEEP),
    "big endian.tif": (image(DEEP.astype(">u2")), DEEP),
    "float.tif": (image(DEEP / np.float32(65535)), DEEP),
}


@pytest.mark.parametrize("name", PICTURES)
def test_modes_are_read_and_written_without_loss(name, tmp_path):
    source, expected = PICTURES[name]
    source.save(tmp_path / name)
    picture = read_picture(tmp_path / name)
    np.testing.assert_array_equal(picture.pixels, expected, strict=True)
    write_png(tmp_path / "out.png", picture)
    np.testing.assert_array_equal(np.asarray(Image.open(tmp_path / "out.png")).reshape(expected.shape), expected)


def test_values_past_the_usual_range_are_scaled(tmp_path):
    Image.fromarray(np.float32([[-20, 0, 80]])).save(tmp_path / "heights.tif")
    picture = read_picture(tmp_path / "heights.tif")
    assert picture.value_range == (-20, 80) and picture.pixels.ravel().tolist() == [0, 13107, 65535]


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown turned a quarter clockwise.
    image(RGBA).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_picture(tmp_path / "a.png").pixels, np.rot90(RGBA, -1))


@pytest.mark.parametrize(
    "name, damage, cause",
    [
        ("a.png", lambda data: b"", "is empty"),
        ("a.png", lambda data: b"<html>", "no format that Pillow knows"),
        ("a.png", lambda data: data[: len(data) // 2], "truncated"),
        ("a.jpg", lambda data: data[:-100], "truncated"),
    ],
)
def test_broken_pictures(name, damage, cause, tmp_path):
    path = tmp_path / name
    image(np.tile(RGBA[..., :3], (9, 9, 1))).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FitError, match=f"{name}: .*{cause}"), blaming(path):
        read_picture(path)


def test_nan_pixels(tmp_path):
    Image.fromarray(np.float32([[0, np.nan]])).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match="NaN"):
        read_picture(tmp_path / "a.tif")
