import numpy as np
import pytest
from PIL import Image

from cupynn.apps.scene.built_in import built_in_scene
from cupynn.apps.scene.frames import Frame, Mask
from cupynn.apps.scene.pictures import load, load_all, load_mask, scaled_size

RGBA = np.random.default_rng(0).integers(0, 256, (5, 7, 4), np.uint8)
GREY = RGBA[..., 0]


def saved(path, image, **options):
    image.save(path, **options)
    return Frame(path.stem, np.eye(4)[:3], image.size, (1, 1), picture=path)


def opaque(values):
    return np.dstack([values, np.full((5, 7), 255)])


def palette():
    image = Image.fromarray(GREY % 7)
    image.putpalette(RGBA[0, :, :3].tobytes())
    image.info["transparency"] = RGBA[0, :, 3].tobytes()
    return image


MODES = {
    "rgba.png": (Image.fromarray(RGBA), RGBA),
    "grey alpha.png": (Image.fromarray(RGBA[..., :2]), RGBA[..., [0, 0, 0, 1]]),
    "palette.png": (palette(), RGBA[0, GREY % 7]),
    "deep.png": (Image.fromarray(GREY.astype(np.uint16) * 257), opaque(RGBA[..., [0, 0, 0]])),
    "float.tif": (Image.fromarray(GREY / np.float32(255)), opaque(RGBA[..., [0, 0, 0]])),
    "cmyk.tif": (Image.fromarray(RGBA[..., :3]).convert("CMYK"), opaque(RGBA[..., :3])),
}


@pytest.mark.parametrize("name", MODES)
def test_modes(tmp_path, name):
    image, expected = MODES[name]
    np.testing.assert_array_equal(load(saved(tmp_path / name, image)), expected.astype(np.uint8), strict=True)


def area_mean(values, width, height):
    """By way of a size that both divide."""
    fine = values.repeat(height, axis=0).repeat(width, axis=1)
    return fine.reshape(height, len(values), width, values.shape[1], -1).mean(axis=(1, 3))


@pytest.mark.parametrize("downscale, size", [(1.4, (5, 4)), (2, (4, 3)), (100, (1, 1))])
def test_downscaling_weighs_by_area_and_by_alpha(tmp_path, downscale, size):
    assert scaled_size((7, 5), downscale) == size
    alpha = area_mean(RGBA[..., 3:], *size)
    colour = area_mean(RGBA[..., :3] * RGBA[..., 3:].astype(float), *size) / alpha
    pixels = load(saved(tmp_path / "a.png", Image.fromarray(RGBA)), downscale)
    np.testing.assert_allclose(pixels, np.dstack([colour, alpha]), atol=0.501)


def test_a_jpeg_that_is_decoded_smaller_does_not_shift(tmp_path):
    ramp = np.tile(np.linspace(0, 255, 65).astype(np.uint8), (33, 1))
    pixels = load(saved(tmp_path / "a.jpg", Image.fromarray(ramp), quality=100), 4)
    np.testing.assert_allclose(pixels[..., :1], area_mean(ramp[..., None], 16, 8), atol=2)


@pytest.mark.parametrize("downscale", [0, 0.5, np.nan, np.inf])
def test_a_bad_downscale(downscale):
    with pytest.raises(ValueError, match="downscale"):
        scaled_size((7, 5), downscale)


@pytest.mark.parametrize("inverted", [False, True])
def test_a_pixel_that_covers_an_ignored_one_is_ignored(tmp_path, inverted):
    used = GREY > 30
    Image.fromarray(np.uint8(used != inverted)).save(tmp_path / "mask.png")
    frame = Frame("a", np.eye(4)[:3], (7, 5), (1, 1), mask=Mask(tmp_path / "mask.png", inverted))
    np.testing.assert_array_equal(load_mask(frame), used, strict=True)
    np.testing.assert_array_equal(load_mask(frame, 2), area_mean(used[..., None], 4, 3)[..., 0] == 1)


def test_a_picture_that_is_cut_off_is_named(tmp_path):
    frame = saved(tmp_path / "cut.png", Image.fromarray(RGBA))
    frame.picture.write_bytes(frame.picture.read_bytes()[:100])
    with pytest.raises(ValueError, match="frame cut: .*cut.png: cannot be read"):
        list(load_all([frame]))


def test_pictures_come_in_order_and_few_wait():
    drawn = []

    def frame(index):
        return Frame("a", np.eye(4)[:3], (1, 1), (1, 1), picture=lambda size: drawn.append(index) or index)

    for index, loaded in enumerate(load_all([frame(index) for index in range(60)])):
        assert loaded == (index, None) and len(drawn) <= index + 17
    assert len(drawn) == 60


def test_the_built_in_scene_is_drawn_through_its_cameras():
    scene = built_in_scene(48, 5)
    assert len(scene.train) == 5 and len({frame.name for frame in scene.train + scene.test}) == 7
    angles = np.linspace(0, 2 * np.pi, 200)
    rim = np.array([[1.2 * np.cos(a), 1.2 * np.sin(a), z] for a in angles for z in (0, -0.12)])
    for frame in scene.train + scene.test:
        alpha = load(frame)[..., 3]
        x, y, z = ((rim - frame.pose[:, 3]) @ frame.pose[:, :3]).T
        across, down = 48 * (0.5 - frame.focal[0] * x / z), 48 * (0.5 + frame.focal[1] * y / z)
        rows, columns = np.nonzero(alpha)
        extremes = np.array([columns.min(), columns.max(), rows.max()]) + 0.5
        np.testing.assert_allclose(extremes, [across.min(), across.max(), down.max()], atol=1)
        assert len(np.unique(alpha)) > 4 and not alpha[[0, -1]].any() and not alpha[:, [0, -1]].any()
    assert load(scene.test[0], 2).shape == (24, 24, 4)
