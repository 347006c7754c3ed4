from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from cupynn.apps.scene.built_in import built_in_scene
from cupynn.apps.scene.framing import frame_scene
from cupynn.apps.scene.pictures import load, load_mask
from cupynn.apps.scene.read import read_cameras, read_scene
from tests.apps.cameras import projection, write_projections

FRAMES = [replace(frame, size=(8, 6), focal=(1.2, 1.5), centre=(0.45, 0.6)) for frame in built_in_scene(8, 11).train]
OBJECT = np.pad(np.ones((2, 4), bool), 2)


def write(folder, name="{:03}.png", mask=None, size=(8, 6), frames=FRAMES, **changes):
    write_projections(folder, frames, (0, 0, 0.15), 1.5, **changes)
    for index in range(len(frames)):
        for kind, image in ("image", Image.new("RGB", size, (index, 9, 9))), ("mask", mask):
            if image:
                (folder / kind).mkdir(exist_ok=True)
                image.save(folder / kind / name.format(index))
    return folder


def all_frames(folder):
    scene = read_scene(folder)
    return {int(load(frame)[3, 3, 0]): frame for frame in scene.train + scene.test}


@pytest.mark.parametrize("name", ["{:06}.png", "{}.png", "scan24_{:03}.PNG", "scan24_{}_r5000.png"])
@pytest.mark.parametrize("factor", [1, -2.5])
def test_each_picture_gets_its_camera_whatever_the_matrices_scale(tmp_path, name, factor):
    scaled = {f"world_mat_{i}": factor * projection(frame)[:3] for i, frame in enumerate(FRAMES)}
    found = all_frames(write(tmp_path, name, **scaled))
    for index, frame in enumerate(FRAMES):
        for key in "pose", "focal", "centre", "size":
            np.testing.assert_allclose(getattr(found[index], key), getattr(frame, key), atol=1e-9)
    assert [frame.name for frame in read_cameras(tmp_path)][:2] == ["000", "001"]


@pytest.mark.parametrize(
    "mask",
    [
        Image.fromarray(OBJECT),
        Image.fromarray(OBJECT.astype(np.uint8)),
        Image.fromarray(np.uint8(3 + 250 * OBJECT)).convert("RGB"),
        Image.fromarray(np.uint16(65535 * OBJECT)),
        Image.fromarray(np.uint8(np.dstack([OBJECT | True, OBJECT]) * 255)),
        Image.fromarray(np.uint8(np.dstack([np.indices(OBJECT.shape)[1] * 30, OBJECT * 255]))),
        Image.fromarray(np.uint8(OBJECT * np.arange(8))),
        Image.fromarray(OBJECT).resize((16, 12), Image.NEAREST),
    ],
)
def test_a_mask_becomes_the_alpha(tmp_path, mask):
    frame = all_frames(write(tmp_path, mask=mask))[4]
    assert (load(frame)[..., 3] == 255 * OBJECT).all() and load_mask(frame) is None
    assert load(frame, 2)[1, 1].tolist() == [4, 9, 9, 255]
    framing = frame_scene(read_scene(tmp_path))
    assert (framing.centre.tolist(), framing.half_side, framing.levels) == ([0, 0, 0.15], 1.5, 1)


@pytest.mark.parametrize("mask", [None, Image.new("L", (8, 6), 255)])
def test_without_masks_or_with_white_ones_there_is_a_background(tmp_path, mask):
    assert not frame_scene(read_scene(write(tmp_path, mask=mask))).transparent


def test_a_missing_picture_does_not_shift_the_others(tmp_path):
    (write(tmp_path) / "image" / "002.png").unlink()
    with pytest.warns(UserWarning, match="missing: image/002"):
        np.testing.assert_allclose(all_frames(tmp_path)[3].pose, FRAMES[3].pose, atol=1e-9)


def test_pictures_counted_from_one_are_not_shifted_when_one_is_missing(tmp_path):
    folder = write(tmp_path) / "image"
    for index in reversed(range(len(FRAMES))):
        (folder / f"{index:03}.png").rename(folder / f"{index + 1:03}.png")
    np.testing.assert_allclose(all_frames(tmp_path)[3].pose, FRAMES[3].pose, atol=1e-9)
    (folder / "011.png").unlink()
    with pytest.raises(ValueError, match="unclear whether picture 000 is missing"):
        read_scene(tmp_path)


def test_the_arrays_numbers_may_be_padded(tmp_path):
    np.savez(tmp_path / "cameras.npz", **{f"world_mat_{i:03}": projection(frame) for i, frame in enumerate(FRAMES)})
    np.testing.assert_allclose(read_cameras(tmp_path)[10].pose, FRAMES[10].pose, atol=1e-9)


def test_inverted_masks_are_warned_of(tmp_path):
    wide = [replace(each, focal=(0.8, 1)) for each in FRAMES]
    with pytest.warns(UserWarning, match="lie outside its sphere"):
        frame_scene(read_scene(write(tmp_path, mask=Image.fromarray(~OBJECT), frames=wide)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_mat_3": np.zeros((4, 4))}, "frame 3: the pose is singular"),
        ({"world_mat_3": projection(FRAMES[3]).T}, "frame 3: .*transposed"),
        ({"world_mat_3": np.full((4, 4), np.nan)}, "frame 3: .*finite"),
        ({"world_mat_3": np.array([[9, 1, 4, 0], [0, 9, 3, 0], [0, 0, 1, 4]])}, "frame 3: .*skewed"),
        ({"scale_mat_2": np.eye(4)}, "scale_mat_2 differs"),
        ({"scale_mat_0": 2 * np.eye(4)}, "last row of scale_mat_0"),
        ({"mask": Image.new("L", (8, 6))}, "the masks or the pictures are empty"),
        ({"name": "a{0}_{0}.png"}, "the order of its pictures is unclear"),
        ({"size": (4, 3)}, "frame image/000.png: .*was it scaled"),
        ({"mask": Image.new("L", (6, 6))}, "the size of its mask"),
        (
            {"frames": [replace(each, pose=FRAMES[0].pose + [0, 0, 0, 1e-4 * i]) for i, each in enumerate(FRAMES)]},
            "nearly one point",
        ),
        ({"frames": [replace(each, pose=each.pose * [1, -1, -1, 1]) for each in FRAMES]}, "do not see the middle"),
    ],
)
def test_bad_cameras_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        frame_scene(read_scene(write(tmp_path, **options)))


def test_files_that_cannot_be_paired_or_read_are_refused(tmp_path):
    (write(tmp_path, mask=Image.fromarray(OBJECT)) / "mask" / "004.png").unlink()
    with pytest.raises(ValueError, match="image/004.png has no mask"):
        read_scene(tmp_path)
    Image.new("RGB", (8, 6)).save(tmp_path / "image" / "extra.png")
    with pytest.raises(ValueError, match="11 cameras, but .* has 12 pictures"):
        read_scene(tmp_path)
    (tmp_path / "cameras_sphere.npz").write_bytes((tmp_path / "cameras_sphere.npz").read_bytes()[:-40])
    with pytest.raises(ValueError, match="cannot be read as a NumPy"):
        read_scene(tmp_path)
