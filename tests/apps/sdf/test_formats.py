"""Polygons, scenes and scans, in files that are written here by the formats' specifications."""

import base64
import io
import json
import struct
import sys
import zipfile

import laspy
import numpy as np
import pytest
import trimesh

from cupynn.apps.sdf.read import read_geometry
from tests.apps.sdf.solids import box, joined, prism

LETTER_U = prism([(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)], 0, 1)
DART = prism([(0, 0), (4, 3), (0, 6), (8, 3)][::-1], 0, 1)
BOX = joined(box())
POINTS = np.random.default_rng(0).integers(-9000, 9000, (50, 3)) / 8


def rows(table):
    return "".join(" ".join(map(str, row)) + "\n" for row in table)


def ply(vertices, faces, order="<", element="face"):
    """A flag stands before each list. An order of None is text."""
    kind = {"<": "binary_little_endian", ">": "binary_big_endian", None: "ascii"}[order]
    header = f"ply\nformat {kind} 1.0\nelement vertex {len(vertices)}\n" + rows(
        ("property double", axis) for axis in "xyz"
    )
    header += f"element {element} {len(faces)}\nproperty short flag\nproperty list uchar int vertex_index\nend_header\n"
    if order is None:
        return header + rows(vertices) + rows((7, len(face), *face) for face in faces)
    lists = b"".join(struct.pack(f"{order}hB{len(face)}i", 7, len(face), *face) for face in faces)
    return header.encode() + vertices.astype(order + "f8").tobytes() + lists


def collada(vertices, faces, material=""):
    axes = "".join(f'<param name="{axis}" type="float"/>' for axis in "XYZ")
    return f"""<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">{material}
<library_geometries><geometry id="g"><mesh><source id="s">
<float_array id="f" count="{vertices.size}">{rows(vertices)}</float_array>
<technique_common><accessor source="#f" count="{len(vertices)}" stride="3">
{axes}</accessor></technique_common></source>
<vertices id="v"><input semantic="POSITION" source="#s"/></vertices><polylist count="{len(faces)}">
<input semantic="VERTEX" source="#v" offset="0"/><vcount>{rows([map(len, faces)])}</vcount>
<p>{rows(faces)}</p></polylist>
</mesh></geometry></library_geometries><library_visual_scenes><visual_scene id="w"><node id="n"><scale>-1 1 1</scale>
<instance_geometry url="#g"/></node></visual_scene></library_visual_scenes>
<scene><instance_visual_scene url="#w"/></scene></COLLADA>"""


WRITERS = {
    "a.obj": lambda v, f: rows(("v", *row) for row in v) + rows(("f", *np.add(face, 1)) for face in f),
    "a.off": lambda v, f: f"OFF\n{len(v)} {len(f)} 0\n{rows(v)}{rows((len(face), *face, 0.5, 0, 1) for face in f)}",
    "little.ply": ply,
    "big.ply": lambda v, f: ply(v, f, ">"),
    "text.ply": lambda v, f: ply(v, f, None),
    "a.dae": collada,
}


@pytest.fixture
def read(tmp_path):
    def save_and_read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_geometry(tmp_path / name)

    return save_and_read


def measures(mesh):
    solid = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
    return pytest.approx((solid.volume, solid.area), rel=1e-3)


@pytest.mark.parametrize("name", WRITERS)
def test_concave_polygons_at_any_angle(name, read):
    turn = trimesh.transformations.euler_matrix(1, 2, 3)[:3, :3]
    for (vertices, faces), expected in (LETTER_U, (7, 30)), (DART, (12, 34 + 2 * 73**0.5)):
        for start in range(2):
            shifted = [face[start:] + face[:start] for face in faces]
            assert measures(read(name, WRITERS[name](vertices @ turn, shifted))) == expected


def test_strips(read):
    vertices, faces = box()
    strips = [[a, b, d, c] for a, b, c, d in faces]
    for lists in strips, [[corner for strip in strips for corner in (*strip, -1)]]:
        assert measures(read("a.ply", ply(vertices, lists, element="tristrips"))) == (6, 22)


def test_3mf(read):
    assert measures(read("a.3mf", trimesh.Trimesh(BOX.vertices, BOX.faces).export(file_type="3mf"))) == (6, 22)
    file = io.BytesIO()
    objects = "".join(
        f'<object id="{i}"><components>{2 * f"<component objectid={str(i + 1)!r}/>"}</components></object>'
        for i in range(60)
    )
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("3D/3dmodel.model", f'<model>{objects}<build><item objectid="0"/></build></model>')
    with pytest.raises(ValueError, match="parts, and the limit is 65,536"):
        read("doubling.3mf", file.getvalue())


def test_collada_may_lack_a_material_but_no_geometry(read):
    material = '<library_materials><material id="m"><instance_effect url="#gone"/></material></library_materials>'
    assert measures(read("a.dae", collada(*box(), material))) == (6, 22)
    with pytest.raises(ValueError, match="some of its geometry cannot be read"):
        read("a.dae", collada(*box()).replace("</node>", '<instance_geometry url="#gone"/></node>'))


def test_collada_keeps_every_digit_and_follows_its_accessor(read):
    vertices, faces = box()
    padded = np.pad(vertices + [5e5 + 0.01, 4e6 + 0.1, 0], [(0, 1), (0, 1)])
    moves = "<translate>3000000.1 0 0</translate><rotate>0 0 2 180</rotate>"
    document = collada(padded, faces).replace('stride="3"', 'stride="4"').replace("<scale>", moves + "<scale>")
    mesh = read("a.dae", document)
    corners = mesh.vertices[mesh.faces.ravel()] - [3500000.11, -4000002.1, 0]
    np.testing.assert_allclose([corners.min(axis=0), corners.max(axis=0)], [[0, 0, 0], [3, 2, 1]], atol=1e-6)


def gltf():
    """The box in normalised 16-bit integers, and its buffer."""
    positions = np.pad(np.rint(BOX.vertices / 3 * 32767), [(0, 0), (0, 1)]).astype("<i2")
    document = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "scale": [3, 3, 3], "translation": [1, 0, 0]}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "indices": 1}]}],
        "accessors": [
            {"bufferView": 0, "componentType": 5122, "type": "VEC3", "count": 8, "normalized": True},
            {"bufferView": 1, "componentType": 5121, "type": "SCALAR", "count": 36},
        ],
        "bufferViews": [
            {"buffer": 0, "byteLength": 64, "byteStride": 8},
            {"buffer": 0, "byteLength": 36, "byteOffset": 64},
        ],
        "buffers": [{"byteLength": 100, "uri": "the%20box.bin"}],
    }
    return document, positions.tobytes() + BOX.faces.astype("u1").tobytes()


def test_a_skeleton_is_left_out_with_a_word(read, tmp_path):
    document, buffer = gltf()
    document["nodes"][0]["skin"], document["skins"] = 0, [{"joints": [0]}]
    (tmp_path / "the box.bin").write_bytes(buffer)
    with pytest.warns(UserWarning, match="skeleton"):
        read("a.gltf", json.dumps(document))


def test_quantised_gltf_with_its_buffer_beside_it_or_inside(read, tmp_path):
    document, buffer = gltf()
    with pytest.raises(ValueError, match=r"its buffer the%20box\.bin: No such file"):
        read("a.gltf", json.dumps(document))
    (tmp_path / "the box.bin").write_bytes(buffer)
    for _ in range(2):
        mesh = read("a.gltf", json.dumps(document))
        np.testing.assert_allclose(mesh.vertices, np.add(BOX.vertices, [1, 0, 0]), atol=1e-4)
        document["buffers"][0]["uri"] = "data:application/octet-stream;base64," + base64.b64encode(buffer).decode()


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda d: d["meshes"][0]["primitives"][0].update(mode=6), "triangle fans"),
        (lambda d: d["accessors"][0].update(sparse={}), "sparse"),
        (lambda d: d.update(nodes=[{"children": [i + 1]} for i in range(300)] + [{"mesh": 0}]), "more than 256 deep"),
    ],
)
def test_gltf_that_would_be_misread_is_refused(change, cause, read, tmp_path):
    document, buffer = gltf()
    (tmp_path / "the box.bin").write_bytes(buffer)
    change(document)
    with pytest.raises(ValueError, match=cause):
        read("a.gltf", json.dumps(document))


@pytest.mark.parametrize("kind", ["ascii", "binary"])
def test_pcd_without_the_pixels_that_saw_nothing(kind, read, monkeypatch):
    pytest.importorskip("pypcd4")
    table = np.vstack([np.full(6, np.nan), np.hstack([-POINTS, POINTS])]).astype("<f4")
    header = "# .PCD\nVERSION .5\nFIELDS normal_x normal_y normal_z x y z\nSIZE 4 4 4 4 4 4\nTYPE F F F F F F\n"
    body = table.tobytes() if kind == "binary" else rows(table).replace("\n", " \r\n").encode()
    data = f"{header}WIDTH 51\nPOINTS 51\nDATA {kind}\n".encode() + body
    cloud = read("a.pcd", data)
    np.testing.assert_array_equal([cloud.points, -cloud.normals], [POINTS] * 2)
    with pytest.raises(ValueError, match="promises 52 points"):
        read("a.pcd", data.replace(b"POINTS 51", b"POINTS 52"))
    monkeypatch.setitem(sys.modules, "pypcd4", None)
    with pytest.raises(ValueError, match=r"cupynn\[formats\]"):
        read("a.pcd", data)


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_las_far_from_the_origin_and_without_its_noise(name, read):
    if name == "a.laz":
        pytest.importorskip("lazrs")
    scan, file, place = laspy.create(point_format=6, file_version="1.4"), io.BytesIO(), np.array([5e5, 4e6, 0])
    scan.header.offsets, scan.header.scales = place, np.full(3, 1e-3)
    scan.x, scan.y, scan.z = (POINTS + place).T
    scan.classification = [7] + [2] * 49
    scan.write(file, do_compress=name == "a.laz")
    np.testing.assert_allclose(read(name, file.getvalue()).points - place, POINTS[1:], atol=1e-6)
    with pytest.raises(ValueError, match=r"cut off|cannot be read"):
        read(name, file.getvalue()[:-120])


def test_a_ply_whose_faces_have_another_name_is_not_taken_for_a_cloud(read):
    header = "ply\nformat ascii 1.0\nelement vertex 3\nproperty float x\nproperty float y\nproperty float z\n"
    faces = "element faces 1\nproperty list uchar int vertex_indices\nend_header\n0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n"
    with pytest.raises(ValueError, match="'faces' lists vertices as a face does"):
        read("a.ply", (header + faces).encode())
