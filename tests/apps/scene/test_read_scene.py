import json
import struct

import numpy as np
import pytest
from PIL import Image

from cupynn.apps.scene.pictures import load, load_mask
from cupynn.apps.scene.read import read_cameras, read_scene
from tests.apps.cameras import write_cameras

pytestmark = pytest.mark.filterwarnings("error")

POSE = [[0, 0, 1, 4], [1, 0, 0, 5], [0, 1, 0, 6], [0, 0, 0, 1]]  # At (4, 5, 6), looking along -x, with z up.
COLMAP_POSE = (0.5, 0.5, 0.5, -0.5, -5, 6, 4)  # The same.
CAMERA = {"fl_x": 10, "fl_y": 9, "cx": 3, "cy": 4.5, "w": 8.0, "h": 6.0}


def picture(path, size=(8, 6), colour="red", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path, **options)


def transforms(folder, paths=("a.png", "b.png"), name="transforms.json", last=None, shared=CAMERA, **keys):
    frames = [{"file_path": path, "transform_matrix": POSE} for path in paths]
    frames[-1].update(last or {})
    (folder / name).write_text(json.dumps({**shared, **keys, "frames": frames}), encoding="utf-8")
    return folder / name


def colmap(folder, suffix, model=("PINHOLE", 1), parameters=(10, 9, 3, 4.5), names=("b c.png", "a.png")):
    folder.mkdir(parents=True)
    if suffix == ".txt":
        pose = " ".join(map(str, COLMAP_POSE))
        cameras = f"# Cameras\n7 {model[0]} 8 6 {' '.join(map(str, parameters))}\n".encode()
        images = "".join(f"{3 * i} {pose} 7 {name}\n{'1.5 2.5 -1 ' * 4 * i}\n" for i, name in enumerate(names)).encode()
        points = b"# Points\n9 1 2 3 255 0 0 0.5 3 0\n"
    else:
        cameras = struct.pack(f"<QiiQQ{len(parameters)}d", 1, 7, model[1], 8, 6, *parameters)
        images = struct.pack("<Q", len(names)) + b"".join(
            struct.pack("<i7di", 3 * i, *COLMAP_POSE, 7) + name.encode() + b"\0" + struct.pack("<Qddq", 1, 1.5, 2.5, -1)
            for i, name in enumerate(names)
        )
        points = struct.pack("<QQ3d3BdQii", 1, 9, 1, 2, 3, 255, 0, 0, 0.5, 1, 3, 0)
    for name, data in ("cameras", cameras), ("images", images), ("points3D", points):
        (folder / f"{name}{suffix}").write_bytes(data)


def names(frames):
    return [frame.name for frame in frames]


@pytest.fixture
def folder(tmp_path):
    for name in "a.png", "b.png":
        picture(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("held_out", ["test", "val"])
def test_blender(tmp_path, held_out):
    for split in "train", held_out:
        picture(tmp_path / split / "r.0.png")
        transforms(tmp_path, [f"./{split}/r.0"], f"transforms_{split}.json", shared={"camera_angle_x": np.pi / 2})
    scene = read_scene(tmp_path)
    assert (names(scene.train), names(scene.test)) == (["train_r.0"], [f"{held_out}_r.0"])
    assert scene.train[0].size == (8, 6) and scene.train[0].focal == pytest.approx((4 / 8, 4 / 6))
    np.testing.assert_array_equal(scene.train[0].pose, POSE[:3])


@pytest.mark.parametrize(
    "keys, focal", [({"camera_angle_x": np.pi / 2}, 20), ({"y_fov": 90}, 5), ({"fl_x": 30}, 30), ({"fl_y": "7"}, 7)]
)
def test_cameras_need_no_pictures_and_no_size(tmp_path, keys, focal):
    frame = read_cameras(transforms(tmp_path, ["test/r_0"], shared=keys))[0]
    assert (frame.name, frame.size, frame.picture) == ("r_0", None, None)
    assert frame.with_size((40, 10)).focal == pytest.approx((focal / 40, focal / 10))
    assert frame.with_size((40, 10)).with_size((4, 1)).focal == frame.with_size((40, 10)).focal


def test_a_frame_overrides_the_file(folder):
    picture(folder / "b.png", (4, 2))
    own = {"w": 4, "h": 2, "camera_angle_x": np.pi / 2, "is_fisheye": True, "k4": 0.25}
    scene = read_scene(transforms(folder, last=own, k1=0.1, p2=0.2, aabb_scale=4))
    a, b = scene.train
    assert (a.focal, a.centre, a.fisheye) == ((10 / 8, 9 / 6), (3 / 8, 4.5 / 6), False)
    assert (a.distortion, b.distortion) == ((0.1, 0, 0, 0, 0, 0.2), (0.1, 0, 0, 0.25, 0, 0))
    assert b.focal == pytest.approx((0.5, 1)) and b.fisheye and scene.aabb_scale == 4


def test_nerfstudio(folder):
    picture(folder / "masks" / "b.png", colour="black")
    keys = {"camera_model": "OPENCV", "distortion_params": [1, 2, 3, 4, 5, 6], "test_filenames": ["./b.png"]}
    with pytest.warns(UserWarning, match="different values of fl_x"):
        scene = read_scene(transforms(folder, last={"mask_path": "masks/b.png", "fl_x": 16}, **keys))
    assert (names(scene.train), names(scene.test)) == (["a"], ["b"])
    assert scene.train[0].distortion == (1, 2, 3, 4, 5, 6) and not load_mask(scene.test[0]).any()


def test_instant_ngp_ignores_what_a_dynamic_mask_marks(folder):
    picture(folder / "dynamic_mask_a.png", colour="white")
    a, b = read_scene(transforms(folder)).train
    assert not load_mask(a).any() and load_mask(b) is None


def test_every_eighth_picture_that_exists_is_held_out(tmp_path):
    paths = [f"{i:02}.jpg" for i in reversed(range(13))]
    for path in paths[:-4]:
        picture(tmp_path / path)
    with pytest.warns(UserWarning, match="4 frames whose pictures are missing: 03.jpg") as caught:
        scene = read_scene(transforms(tmp_path, paths))
    assert len(caught) == 1 and names(scene.test) == ["04", "12"] and len(scene.train) == 7


@pytest.mark.parametrize("path", ["images\\é.png", "IMAGES/É.PNG", "images/e\u0301", "Q:\\old\\images\\é.png"])
def test_paths_from_other_systems(tmp_path, path):
    picture(tmp_path / "images" / "é.png")
    assert read_scene(transforms(tmp_path, [path])).train[0].picture.samefile(tmp_path / "images" / "é.png")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_edited_json(folder, encoding):
    path = transforms(folder)
    path.write_text("// Edited.\r\n" + path.read_text()[:-1] + ",}", encoding=encoding)
    assert names(read_scene(path).train) == ["a", "b"]


def test_names_are_distinct_and_safe(tmp_path):
    assert names(read_cameras(transforms(tmp_path, ["x/a/1.png", "x/b/1.jpg"]))) == ["a_1", "b_1"]
    paths = ["../..", "a.png", "A.jpg", "a_2", "nul", "what?"]
    assert names(read_cameras(transforms(tmp_path, paths))) == ["frame", "a", "A_3", "a_2", "nul_", "what_"]


def test_a_pose_loses_its_scale(folder):
    scaled = np.array(POSE)[:3] * [0.01, 0.02, 0.03, 1]
    frame = read_cameras(transforms(folder, last={"transform_matrix": scaled.tolist()}))[1]
    np.testing.assert_allclose(frame.pose, POSE[:3], atol=1e-15)


def test_exif_orientation_counts_only_if_the_size_demands_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise.
    values = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    for name in "a.png", "b.png":
        Image.fromarray(values).save(tmp_path / name, exif=exif)
    a, b = read_scene(transforms(tmp_path, last={"w": 6, "h": 8})).train
    np.testing.assert_array_equal(load(a)[..., :3], values)
    np.testing.assert_array_equal(load(b)[..., :3], np.rot90(values, -1))


@pytest.mark.parametrize(
    "keys, cause",
    [
        ({"w": 16, "h": 12}, "size is 8 x 6, but its camera's is 16 x 12"),
        ({"w": 0}, "w must be from 1"),
        ({"transform_matrix": np.zeros((4, 4)).tolist()}, "singular"),
        ({"transform_matrix": np.ones((3, 4)).tolist()}, "singular"),
        ({"transform_matrix": np.diag([1, 1, -1, 1]).tolist()}, "mirrored"),
        ({"transform_matrix": np.diag([1, np.nan, 1, 1]).tolist()}, "not finite"),
        ({"transform_matrix": np.triu(np.ones((4, 4))).tolist()}, "sheared"),
        ({"transform_matrix": np.transpose(POSE).tolist()}, "transposed"),
        ({"transform_matrix": [[1, 2], [3]]}, "rows of four"),
        ({"transform_matrix": None}, "no transform_matrix"),
        ({"camera_model": "EQUIRECTANGULAR"}, "lens model 'EQUIRECTANGULAR'"),
        ({"latlong": True}, "lens model 'latlong'"),
        ({"camera_model": "FULL_OPENCV", "k4": 1}, "rational"),
        ({"camera_angle_x": 40}, "radians"),
        ({"fl_x": -1}, "fl_x must be positive"),
        ({"k1": "much"}, "k1 must be a finite number"),
        ({"mask_path": "gone.png"}, "mask.*does not exist"),
        ({"mask_path": "square.png"}, "size of its mask"),
    ],
)
def test_a_bad_frame_is_named(folder, keys, cause):
    picture(folder / "square.png", (20, 20))
    with pytest.raises((ValueError, FileNotFoundError), match=f"frame b.png: .*{cause}"):
        read_scene(transforms(folder, last=keys))


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "empty"),
        ('{"frames": [', "line 1"),
        ("[]", "list of"),
        ('{"frames": [1]}', "frame 0"),
        ('{"frames": [{}]}', "no focal length"),
        ('{"w": 1, "w": 2}', "two different values"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, cause):
    (tmp_path / "transforms.json").write_text(text)
    with pytest.raises(ValueError, match=f"transforms.json: .*{cause}"):
        read_scene(tmp_path)


def test_an_odd_or_damaged_picture_is_named(folder):
    picture(folder / "c.png", (4, 3))
    path = transforms(folder, ["c.png", "a.png", "b.png"], shared={"camera_angle_x": 1})
    with pytest.raises(ValueError, match="frame c.png: .*4 x 3.*8 x 6"):
        read_scene(path)
    (folder / "c.png").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="frame c.png: .*Git LFS"):
        read_scene(path)


def test_folders_with_no_scene_or_several(folder):
    with pytest.raises(FileNotFoundError, match="found no cameras"):
        read_scene(folder)
    with pytest.raises(FileNotFoundError, match="none of the pictures.*gone.png"):
        read_scene(transforms(folder, ["gone.png"], "transforms_1.json"))
    transforms(folder, name="transforms_2.json")
    with pytest.raises(ValueError, match="transforms_1.json, transforms_2.json"):
        read_scene(folder)
    transforms(folder)
    transforms(folder, ["b.png"], "transforms_train.json")
    with pytest.warns(UserWarning, match="using .*transforms_train.json"):
        assert names(read_scene(folder).train) == ["b"]


@pytest.mark.parametrize("suffix", [".txt", ".bin"])
@pytest.mark.parametrize(
    "model, parameters, fy, distortion",
    [
        (("SIMPLE_PINHOLE", 0), (10, 3, 4.5), 10, (0, 0, 0, 0, 0, 0)),
        (("RADIAL", 3), (10, 3, 4.5, 1, 2), 10, (1, 2, 0, 0, 0, 0)),
        (("OPENCV", 4), (10, 9, 3, 4.5, 1, 2, 3, 4), 9, (1, 2, 0, 0, 3, 4)),
        (("OPENCV_FISHEYE", 5), (10, 9, 3, 4.5, 1, 2, 3, 4), 9, (1, 2, 3, 4, 0, 0)),
        (("FULL_OPENCV", 6), (10, 9, 3, 4.5, 1, 2, 3, 4, 5, 0, 0, 0), 9, (1, 2, 5, 0, 3, 4)),
    ],
)
def test_colmap_lenses(tmp_path, suffix, model, parameters, fy, distortion):
    colmap(tmp_path / "model", suffix, model, parameters)
    a, b = read_cameras(tmp_path / "model")
    assert (a.name, b.name, a.size, a.focal, a.centre) == ("a", "b c", (8, 6), (10 / 8, fy / 6), (3 / 8, 4.5 / 6))
    assert (a.distortion, a.fisheye) == (distortion, "FISHEYE" in model[0])
    np.testing.assert_allclose(a.pose, POSE[:3], atol=1e-14)


@pytest.mark.parametrize(
    "model, pictures, size",
    [
        ("sparse/0", "images", (8, 6)),
        ("sparse", "images_2", (4, 3)),
        ("colmap/sparse/0", "images", (8, 6)),
        ("dense/0/sparse", "dense/0/images", (8, 6)),
    ],
)
@pytest.mark.parametrize("suffix", [".txt", ".bin"])
def test_colmap_layouts(tmp_path, model, pictures, size, suffix):
    colmap(tmp_path / model, suffix)
    for name in "a.png", "b c.png":
        picture(tmp_path / pictures / name, size)
    picture((tmp_path / pictures).with_name("masks") / "a.png.png", colour="black")
    for path in tmp_path, tmp_path / model, tmp_path / model / f"images{suffix}":
        scene = read_scene(path)
        a, b = scene.train
        assert (a.size, a.focal, b.mask) == (size, (10 / 8, 9 / 6), None) and not load_mask(a).any()
        np.testing.assert_array_equal(scene.points, [[1, 2, 3]])


def test_colmap_pictures_may_be_smaller_only_all_together(tmp_path):
    colmap(tmp_path / "sparse", ".bin")
    for name in "a.png", "b c.png":
        picture(tmp_path / "images" / name, (4, 3))
    with pytest.warns(UserWarning, match="cameras are scaled"):
        assert read_scene(tmp_path).train[0].size == (4, 3)
    picture(tmp_path / "images" / "b c.png")
    with pytest.raises(ValueError, match="frame images/a.png: .*4 x 3"):
        read_scene(tmp_path)


@pytest.mark.parametrize("suffix", [".txt", ".bin"])
def test_a_bad_colmap_model_is_named(tmp_path, suffix):
    colmap(tmp_path / "lens", suffix, ("FOV", 7), (10, 9, 3, 4.5, 1))
    with pytest.raises(ValueError, match="frame a.png: the lens model 'FOV'"):
        read_cameras(tmp_path / "lens")
    colmap(tmp_path / "cut", suffix)
    path = tmp_path / "cut" / f"images{suffix}"
    path.write_bytes(path.read_bytes()[:62])
    with pytest.raises(ValueError, match=f"images{suffix}: .*(cut off|line 3)"):
        read_cameras(path)


def test_written_cameras_are_read_back(tmp_path):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0].astype(np.float32)
    own = {"transform_matrix": np.column_stack([turn, [0.1, 0.2, 0.3]]).tolist(), "is_fisheye": True, "fl_x": 1 / 3}
    frames = read_cameras(transforms(tmp_path, ["a.jpg.png", "é"], last=own, k1=0.1, p1=0.01))
    write_cameras(tmp_path / "out.json", frames)
    for before, after in zip(frames, read_cameras(tmp_path / "out.json"), strict=True):
        np.testing.assert_equal(vars(after), vars(before))


@pytest.mark.parametrize("suffix", [".txt", ".bin"])
def test_a_colmap_models_files_may_be_in_upper_case(tmp_path, suffix):
    colmap(tmp_path / "sparse", suffix)
    for path in list((tmp_path / "sparse").iterdir()):
        path.rename(path.with_name(path.name.upper()))
    for name in "a.png", "b c.png":
        picture(tmp_path / "images" / name)
    for given in tmp_path, tmp_path / "sparse" / f"images{suffix}".upper():
        scene = read_scene(given)
        assert len(scene.train) == 2 and scene.points.tolist() == [[1, 2, 3]]
