import struct
import sys
import zlib

import numpy as np
import png
import pytest
import tifffile
from PIL import Image

from cupynn.apps.files import FitError, blaming
from cupynn.apps.image.picture import read_picture, write_in_kind, write_png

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
    "float.tif": (image(DEEP / np.float32(65535)), DEEP / np.float32(65535)),
}


@pytest.mark.parametrize("name", PICTURES)
def test_modes_are_read_and_written_without_loss(name, tmp_path):
    source, expected = PICTURES[name]
    source.save(tmp_path / name)
    picture = read_picture(tmp_path / name)
    np.testing.assert_array_equal(picture.pixels, expected, strict=True)
    write_png(tmp_path / "out.png", picture)
    np.testing.assert_array_equal(
        np.asarray(Image.open(tmp_path / "out.png")).reshape(expected.shape), DEEP if "float" in name else expected
    )


def test_values_past_the_usual_range_are_scaled(tmp_path):
    Image.fromarray(np.float32([[-20, 0, 80]])).save(tmp_path / "heights.tif")
    picture = read_picture(tmp_path / "heights.tif")
    assert picture.value_range == (-20, 80) and picture.pixels.ravel().tolist() == pytest.approx([0, 0.2, 1])


def plain_png(values, depth=16, key=None):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    height, width, channels = values.shape
    bits = np.unpackbits(values.astype(">u2")[..., None].view(np.uint8), axis=-1)[..., -depth:]
    rows = b"".join(b"\0" + np.packbits(row).tobytes() for row in bits)
    header = chunk(b"IHDR", struct.pack(">2I2B3x", width, height, depth, (0, 4, 2, 6)[channels - 1]))
    header += b"" if key is None else chunk(b"tRNS", key.astype(">u2").tobytes())
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    "channels, depth, keyed",
    [(2, 16, 0), (3, 16, 0), (4, 16, 0), (1, 16, 1), (3, 16, 1), (1, 4, 1), (1, 2, 1), (1, 1, 1), (1, 8, 1), (3, 8, 1)],
)
def test_every_kind_of_png_keeps_its_bits_and_its_transparency(channels, depth, keyed, tmp_path):
    values, white = np.random.default_rng(0).integers(0, 2**depth, (5, 7, channels)), 65535 if depth > 8 else 255
    (tmp_path / "a.png").write_bytes(plain_png(values, depth, values[2, 3] if keyed else None))
    expected = values * (white // (2**depth - 1))
    expected = np.dstack([expected, white * (values != values[2, 3]).any(axis=2)]) if keyed else expected
    picture = read_picture(tmp_path / "a.png")
    np.testing.assert_array_equal(picture.pixels, expected)
    write_png(tmp_path / "out.png", picture)
    np.testing.assert_array_equal(
        list(png.Reader(bytes=(tmp_path / "out.png").read_bytes()).read()[2]), expected.reshape(5, -1)
    )


RAMP = np.linspace(0, 1, 5 * 7 * 6).reshape(5, 7, 6)
TIFFS = {
    "int8": (np.int8(200 * RAMP[..., 0] - 100), {}),
    "uint32": (np.uint32(4e9 * RAMP[..., 0]), {}),
    "big-endian int16": (np.int16(-3e4 * RAMP[..., 0]), {"byteorder": ">"}),
    "half": (np.float16(RAMP[..., 0]), {"compression": "zlib"}),
    "faint doubles": (1e-9 * RAMP[..., :3], {"photometric": "rgb"}),
    "bright floats with alpha": (
        np.float32(RAMP[..., :4] * [50, 50, 50, 1]),
        {"photometric": "rgb", "extrasamples": [2]},
    ),
    "deep colour in planes": (np.uint16(6e4 * RAMP[..., :3]), {"photometric": "rgb", "planarconfig": "separate"}),
    "six bands": (np.uint8(255 * RAMP), {"photometric": "minisblack", "planarconfig": "contig"}),
    "microscope": (np.uint16(4e3 * RAMP[..., :2]), {"imagej": True, "metadata": {"axes": "CYX"}}),
}


@pytest.mark.parametrize("name", TIFFS)
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_a_tiff_is_written_back_in_kind(name, tmp_path):
    values, options = TIFFS[name]
    in_planes = "separate" in options.values() or "imagej" in options
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(values, 2, 0) if in_planes else values, **options)
    picture = read_picture(tmp_path / "a.tif")
    low, high = picture.value_range
    first = low + (high - low) * picture.pixels[..., 0].astype(float) / picture.white
    np.testing.assert_allclose(first, values.reshape(5, 7, -1)[..., 0], atol=1e-6 * (high - low))
    assert picture.pixels.min() >= 0 and 0.05 < picture.pixels[..., -1].max() / picture.white <= 1
    write_in_kind(tmp_path / "out.tif", picture)
    write_png(tmp_path / "out.png", picture)
    written = tifffile.imread(tmp_path / "out.tif")
    assert (written.dtype, written.shape) == (values.dtype, values.shape)
    np.testing.assert_allclose(written, values, rtol=1e-6)


def test_exr_keeps_its_range(tmp_path, monkeypatch):
    exr = pytest.importorskip("OpenEXR")
    values = np.float16(RAMP[..., :4] * [900, 4, -2, 1])
    exr.File({"type": exr.scanlineimage}, {"RGBA": values, "Z": np.float32(RAMP[..., 5])}).write(
        str(tmp_path / "a.exr")
    )
    with pytest.warns(UserWarning, match="R, G, B, A are fitted, and not Z"):
        picture = read_picture(tmp_path / "a.exr")
    assert picture.value_range == (values[..., 2].min(), values[..., 0].max())
    np.testing.assert_array_equal(picture.pixels[..., 3], values[..., 3])
    write_in_kind(tmp_path / "out.exr", picture)
    written = exr.File(str(tmp_path / "out.exr")).channels()["RGBA"].pixels
    np.testing.assert_allclose(written, values, atol=1e-6)
    monkeypatch.setitem(sys.modules, "OpenEXR", None)
    with pytest.raises(ValueError, match=r"cupynn\[formats\]"):
        read_picture(tmp_path / "a.exr")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_a_png(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image(RGBA[..., :3]).save(tmp_path / "a.png", exif=exif)
    tifffile.imwrite(
        tmp_path / "a.tif", np.uint16(RGBA[..., :3]), photometric="rgb", extratags=[(274, 3, 1, orientation, True)]
    )
    np.testing.assert_array_equal(*(read_picture(tmp_path / name).pixels for name in ("a.png", "a.tif")))


def test_further_frames_are_mentioned(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.uint16(RGBA[..., :2]).T, photometric="minisblack")
    with pytest.warns(UserWarning, match="holds 2 pictures"):
        np.testing.assert_array_equal(read_picture(tmp_path / "a.tif").pixels[..., 0], RGBA[..., 0].T)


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
