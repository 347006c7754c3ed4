import io

import numpy as np
import pytest
import trimesh

from cupynn.apps.files import FitError, blaming
from cupynn.apps.sdf.read import read_geometry
from cupynn.apps.sdf.shape import normalise

BOX = trimesh.creation.box((1, 2, 3))
SPHERE = trimesh.creation.icosphere(1)
TABLE = np.round(np.hstack([SPHERE.vertices * [1, 2, 3] + 5, SPHERE.vertices]), 4)
COLOURS = np.random.default_rng(0).integers(0, 256, (len(TABLE), 3))
NAMES = "x y z nx ny nz".split()


def text(table=TABLE, delimiter=" ", header=""):
    buffer = io.StringIO()
    np.savetxt(buffer, table, "%.12g", delimiter, header=header, comments="")
    return buffer.getvalue()


def ply(table=TABLE, encoding="ascii", names=NAMES, kind="double"):
    properties = "".join(f"property {kind} {name}\n" for name in names)
    header = f"ply\nformat {encoding} 1.0\ncomment café\nelement vertex {len(table)}\n{properties}end_header\n"
    body = (
        text(table).encode() if encoding == "ascii" else table.astype(">f8" if "big" in encoding else "<f8").tobytes()
    )
    return header.encode("latin-1") + body


def exported(kind, mesh=BOX, **options):
    data = mesh.export(file_type=kind, **options)
    return data.encode() if isinstance(data, str) else data


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def as_trimesh(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.faces)


def untidy(data):
    """As an editor on Windows might leave it."""
    return b"\xef\xbb\xbf" + data.replace(b" ", b" \t").replace(b"\n", b" \r\n\r\n  ")


TEXT_MESHES = {
    "a.obj": exported("obj"),
    "a.off": exported("off"),
    "a.stl": exported("stl_ascii"),
    "a.ply": exported("ply", encoding="ascii"),
}
MESHES = {
    **TEXT_MESHES,
    **{f"untidy {name}": untidy(data) for name, data in TEXT_MESHES.items()},
    **{f"upper {name}".upper(): data.upper() for name, data in TEXT_MESHES.items()},
    **{f"wide {name}": data.decode().encode("utf-16") for name, data in TEXT_MESHES.items()},
    **{f"wider {name}": data.decode().encode("utf-32") for name, data in TEXT_MESHES.items()},
    **{f"remarks {name}": data.replace(b"\n", b" # remark\n") for name, data in TEXT_MESHES.items()},
    "latin.obj": b"# caf\xe9\nmtllib gone.mtl\nusemtl caf\xe9\n" + exported("obj"),
    "continued.obj": exported("obj").replace(b"f ", b"f \\\n"),
    "partly coloured.obj": exported("obj").replace(b"\nv ", b" 1 0 0\nv ", 3),
    "one line.off": exported("off").replace(b"OFF\n", b"stcnoff"),
    "named.stl": exported("stl_ascii").replace(b"solid", b"solid vertex normal"),
    "commented.ply": exported("ply").replace(b"element", b"comment see end_header element\nelement", 1),
    "dos.obj": exported("obj").rstrip() + b"\x1a\0\0",
    "binary.ply": exported("ply"),
    "binary.stl": b"solid facet \xff" + exported("stl")[13:] + b"\n",
    "a.glb": exported("glb"),
}


@pytest.mark.parametrize("name", MESHES)
def test_meshes(name, saved):
    mesh = as_trimesh(read_geometry(saved(name, MESHES[name])))
    assert mesh.volume == pytest.approx(6)
    np.testing.assert_allclose(mesh.bounds, BOX.bounds)


def test_obj_polygons_and_relative_indices(saved):
    def pyramid(x):
        corners = [(x, 0, 0), (x + 1, 0, 0), (x + 1, 1, 0), (x, 1, 0), (x, 0, 3)]
        faces = ["-2/1 -3/1 -4/1 -5/1", "-5//1 -4//1 \\\n-1//1", "-4 -3 -1", "-3 -2 -1", "-2 -5 -1"]
        return "".join(["o part\n", *(f"v {a} {b} {c}\n" for a, b, c in corners), *(f"f {face}\n" for face in faces)])

    mesh = as_trimesh(read_geometry(saved("two.obj", pyramid(0) + pyramid(5))))
    assert (mesh.volume, mesh.body_count) == (pytest.approx(2), 2)


def test_ply_quads(saved):
    header = "ply\nformat ascii 1.0\nelement vertex 4\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    header += "element face 1\nproperty list uchar int vertex_indices\nend_header\n"
    mesh = read_geometry(saved("quad.ply", header + "0 0 0\n2 0 0\n2 3 0\n0 3 0\n4 0 1 2 3\n"))
    np.testing.assert_array_equal(mesh.area_vectors(), [[0, 0, 3]] * 2)


def test_scene_with_nested_and_mirrored_instances(saved):
    scene = trimesh.Scene()
    scene.add_geometry(BOX, "parent", "box", transform=trimesh.transformations.translation_matrix([10, 0, 0]))
    scene.graph.update("child", "parent", matrix=np.diag([-2.0, 2, 2, 1]) + np.eye(4, k=3) * 5, geometry="box")
    mesh = as_trimesh(read_geometry(saved("scene.glb", exported("glb", scene))))
    assert mesh.volume == pytest.approx(6 + 48)
    np.testing.assert_allclose(mesh.bounds, [[9.5, -2, -3], [16, 2, 3]])


INDEXED = np.column_stack([np.arange(len(TABLE)), TABLE])
CLOUDS = {
    "plain.xyz": text(),
    "untidy.xyz": untidy(text().encode()),
    "old mac.XYZ": text().replace("\n", "\r"),
    "wide.txt": text(delimiter="\t").encode("utf-16"),
    "wider.txt": text().encode("utf-32"),
    "chinese.xyz": text(header="# 点云表").encode("gbk"),
    "typeset.txt": text(delimiter="\xa0").replace("-", "\u2212").replace(".", "\uff0e"),
    "commas.csv": text(delimiter=", ", header='"X", "Y", "Z", "Normal X", "Normal Y", "Normal Z"') + ",,,,,\n",
    "european.csv": text(delimiter=";", header="Scan 3\n\nx;y;z;nx;ny;nz").replace(".", ","),
    "european.xyz": text().replace(".", ","),
    "counted.pts": text(header=f"# scan\n{len(TABLE)}"),
    "reordered.asc": text(TABLE[:, ::-1], header="//Nz Ny Nx Z[m] Y[m] X[m]"),
    "colours first.xyz": text(np.hstack([TABLE[:, :3], COLOURS, TABLE[:, 3:]])),
    "colours last.xyz": text(np.hstack([TABLE, COLOURS / 255])),
    "indexed.xyz": text(INDEXED),
    "indexed.csv": text(INDEXED, ",", ",x,y,z,nx,ny,nz"),
    "labelled.csv": "x,y,z,nx,ny,nz,note\n" + text(delimiter=",").replace("\n", ",checked\n"),
    "joined.csv": text(TABLE[:9], ",", "x,y,z,nx,ny,nz") + text(TABLE[9:], ",", "x,y,z,nx,ny,nz"),
    "paraview.csv": text(
        np.roll(TABLE, 3, 1), ",", ",".join(f'"{n}:{i}"' for n in ("Normals", "Points") for i in "012")
    ),
    "new paraview.csv": text(
        np.roll(INDEXED, 3, 1), ",", "Normals_0,Normals_1,Normals_2,Point ID,Points_0,Points_1,Points_2"
    ),
    "survey.csv": text(TABLE[:, [1, 0, 2, 3, 4, 5]], ";", "Northing (m);Easting (m);Elevation (m);N_x;N_y;N_z"),
    "suffixes.tsv": text(INDEXED, "\t", "id\tx_mm\ty_mm\tz_mm\tx normal\ty normal\tz normal"),
    "normals first.xyz": text(np.roll(TABLE, 3, 1)),
    "shuffled ids.txt": text(np.column_stack([np.random.default_rng(0).permutation(900)[:42], TABLE])),
    "names.txt": "".join(f"P{number} {line}\n" for number, line in enumerate(text().splitlines())),
    "notes.csv": "note,x,y,z,nx,ny,nz\n"
    + "".join(
        f"{note},{line}\n" for note, line in zip(["", '"a, b"', "c d"] * 14, text(delimiter=",").split(), strict=True)
    ),
    "total.csv": text(INDEXED, ",", "id,x,y,z,nx,ny,nz") + "Total,210,210,210,0,0,0\n",
    "pandas.csv": text(INDEXED, ",", ",0,1,2,3,4,5"),
    "from one.csv": text(np.roll(TABLE, 3, 1), ",", "n1,n2,n3,x1,x2,x3"),
    "brackets.txt": text(np.roll(TABLE, 3, 1)[:, ::-1], " ", "P[z] P[y] P[x] N(2) N(1) N(0)"),
    "numbered.csv": text(INDEXED, ",", ",".join(f"col{number}" for number in range(7))),
    "initials.csv": text(INDEXED[:, [0, 2, 1, 3, 4, 5, 6]], ",", "P,N,E,Z,nx,ny,nz"),
    "points.obj": "".join("v {} {} {}\nvn {} {} {}\n".format(*row) for row in TABLE),
    "points.off": f"NOFF\n{len(TABLE)} 0 0\n{text()}",
    "ascii.ply": ply(kind="float"),
    "unnamed values.ply": ply(np.hstack([TABLE, COLOURS])),
    "untidy.ply": untidy(ply()),
    "little.ply": ply(encoding="binary_little_endian"),
    "big.ply": ply(encoding="binary_big_endian", names=[*"xyz", "normal_x", "normal_y", "normal_z"]),
}


@pytest.mark.parametrize("name", CLOUDS)
def test_clouds(name, saved):
    cloud = read_geometry(saved(name, CLOUDS[name]))
    np.testing.assert_array_equal(np.hstack([cloud.points, cloud.normals]), TABLE)


@pytest.mark.parametrize(
    "separator, thousands, decimal",
    [("\t", ",", "."), (" ", ",", "."), (";", ".", ","), (";", "\u202f", ","), (",", ",", "."), (";", "'", ".")],
)
def test_thousands_separators(separator, thousands, decimal, saved):
    table, marks = TABLE * [4e5, -3e3, 170, 1, 1, 1], str.maketrans({",": thousands, ".": decimal})
    cell = '"{:,.4f}"' if separator == "," else "{:,.4f}"
    rows = [separator.join(cell.format(value).translate(marks) for value in row) for row in table]
    cloud = read_geometry(saved("a.txt", "\n".join(rows)))
    np.testing.assert_allclose(np.hstack([cloud.points, cloud.normals]), table, atol=1e-4)


BARE = {
    "bare.xyz": text(TABLE[:, :3]),
    "bare.ply": ply(TABLE[:, :3], names="xyz"),
    "coloured.xyz": text(np.hstack([TABLE[:, :3], COLOURS])),
    "pandas.csv": text(INDEXED[:, :4], ",", ",0,1,2"),
    "ids.csv": text(INDEXED[:, :4] * [7, 1, 1, 1], ","),
    "velocities.csv": text(TABLE[:, ::-1] * [3, 3, 3, 1, 1, 1], ",", "w,v,u,Z,Y,X"),
}


@pytest.mark.parametrize("name", BARE)
def test_clouds_without_normals(name, saved):
    cloud = read_geometry(saved(name, BARE[name]))
    np.testing.assert_array_equal(cloud.points, TABLE[:, :3])
    assert cloud.normals is None


@pytest.mark.parametrize("others", [TABLE[:, 3:], COLOURS], ids=["normals", "colours"])
def test_whole_coordinates_that_all_differ_are_not_ids(others, saved):
    points = np.rint(TABLE[:, :3] * 1e4) + np.arange(len(TABLE))[:, None]
    np.testing.assert_array_equal(read_geometry(saved("a.xyz", text(np.hstack([points, others])))).points, points)


def changed(row, column, value):
    table = TABLE.copy()
    table[row, column] = value
    return table


TRIANGLE = "v 0 0 0\nv 1 0 1\nv 0 1 2\n"
REFUSED = {
    "empty.obj": ("", "is empty"),
    "blank.ply": (" \n\n", "is empty"),
    "lfs.glb": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "model.fbx": ("x", "ends in one of .obj, .ply"),
    "noise.obj": (exported("glb"), "binary data"),
    "noise.glb": (bytes(range(256)), "cannot be read as GLB"),
    "page.ply": ("<html>", "expected a header"),
    "page.off": ("<html>", "expected the word OFF"),
    "page.xyz": ("<html>", "no line holds a point"),
    "draco.glb": ('{"extensionsRequired":["KHR_draco_mesh_compression"]}', "compressed"),
    "cut.glb": (exported("glb")[:-40], "cannot be read as GLB"),
    "cut.stl": (exported("stl")[:-40], "cut off"),
    "cut text.stl": (exported("stl_ascii")[:-200], "cut off"),
    "cut.off": (exported("off")[:-40], "cut off"),
    "cut.ply": (exported("ply")[:-40], "cut off"),
    "cut text.ply": (ply().rsplit(b"\n", 3)[0], "cut off"),
    "cut.xyz": (text().rsplit(" ", 2)[0], f"line {len(TABLE)} has"),
    "word.xyz": (text() + "1 2 3 4 five 6\n", f"line {len(TABLE) + 1}: expected a number, got 'five'"),
    "first.csv": ("n/a,2,3,0,0,1\n" + text(delimiter=","), "line 1: expected a number, got 'n/a'"),
    "first of three.csv": ("x,y,z\nn/a,2,3\n" + text(TABLE[:, :3], ","), "line 2: expected a number, got 'n/a'"),
    "sheet.csv": (text(delimiter=",") + "#DIV/0!,2,3,0,0,1\n", "expected a number, got '#DIV/0!'"),
    "points.obj": (TRIANGLE, "at least 32 different points, got 3"),
    "index.obj": (TRIANGLE + "f 1 2 9\n", "not among the file's 3"),
    "short.obj": (TRIANGLE + "v 1 1\nf 1 2 3\n", "vertex 4 has fewer than three"),
    "edge.obj": (TRIANGLE + "f 1 2 3\nf 1 2\n", "three or more"),
    "before.obj": (TRIANGLE + "f -1 -2 -5\n", "counted from 1"),
    "index.ply": (exported("ply")[:-4] + b"\xff" * 4, "not among the file's 8"),
    "index.glb": (exported("glb", trimesh.Trimesh(BOX.vertices, BOX.faces + 1, process=False)), "not among"),
    "zero.obj": (TRIANGLE + "f 0 1 2\n", "counted from 1"),
    "none.ply": (ply(TABLE[:0]), "no points"),
    "volume.xyz": (text(np.random.default_rng(0).random((500, 3))), "no normals.*fill a volume"),
    "longer.ply": (ply() + b"1 2 3 4 5 6\n", "more values than its header"),
    "huge.ply": (ply().replace(b"vertex 42", b"vertex 9999999999"), "limit is 134,217,728"),
    "huge.off": ("OFF\n9999999999 1 0\n", "limit is 134,217,728"),
    "nurbs.obj": (TRIANGLE + "f 1 2 3\nsurf 0 1 0 1 1 2 3\n", "free-form"),
    "commas.txt": ("1,234\t5,678\t9,012\n" * 40, "comma in '1,234' is a decimal mark or separates thousands"),
    "thousands.csv": ("".join(f"{a:,.2f},{b:,.2f},{c:,.2f}\n" for a, b, c in TABLE[:, :3] * 10 + 2000), "inside them"),
    "label.xyz": (text(np.column_stack([np.arange(42) % 3, TABLE])), "column 1 is x, or a label"),
    "pixels.xyz": (text(np.column_stack([*np.divmod(np.arange(42), 7), TABLE[:, :3]])), "column 1 is x, or a label"),
    "colours first.xyz": (text(np.hstack([COLOURS, TABLE[:, :3]])), "column 1 is x, or a label"),
    "units.txt": (text(TABLE[:, :3], " ", "x [mm] y [mm] z [µm]"), "different units"),
    "spaces.txt": ("".join(f"5 {x + 300:.2f} 7 {y + 100:.2f} {z}\n" for x, y, z in TABLE[:, :3]), "spaces.*inside"),
    "points.csv": ("".join(f"{1 + n / 999:.3f};{n};7\n{n};{n};7\n" for n in range(20)), "point in '1.0.*thousands"),
    "miscounted.stl": (exported("stl") + exported("stl")[-100:], "promises 12 faces, but it has room for 14"),
    "two.csv": (text(TABLE, ",", "a_x,a_y,a_z,b_x,b_y,b_z"), "which of the columns a_x.* are the position"),
    "degrees.csv": (text(TABLE[:, :3], ",", "Longitude,Latitude,Altitude"), "latitudes"),
    "gap.csv": ("x,y,z,nx,ny,nz,w\n1,2,3,0,0,1,5\n1,,3,0,0,1,5\n", "line 3: expected a number, got ''"),
    "twice.xyz": (text(np.hstack([TABLE, TABLE[:, 3:]])), "cannot tell which"),
    "few.xyz": (text(np.tile(TABLE[:9], (9, 1))), "at least 32 different points, got 9"),
    "nan.xyz": (text(changed(3, 1, np.nan)), "1 of the 42 points have a NaN"),
    "inf.ply": (ply(changed(3, 1, np.inf), "binary_little_endian"), "NaN or infinite"),
    "nan.obj": (TRIANGLE + "v nan 0 0\nf 1 2 3\nf 1 2 4\n", "NaN"),
    "needle.obj": ("v 0 0 0\nv 1 0 0\nv 1 1e-6 0\nf 1 2 3\n", "next to no area"),
    "dot.obj": ("v 1 1 1\nv 1 1 1\nv 1 1 1\nf 1 2 3\n", "in one place"),
    "lines.obj": (TRIANGLE + "v 5 0 0\nf 1 1 2\nf 3 3 4\n", "none of its faces has any area"),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.filterwarnings("error")
def test_refusals_name_the_file_and_the_cause(name, saved):
    content, cause = REFUSED[name]
    path = saved(name, content)
    with pytest.raises(FitError, match=f"{name}: .*{cause}") as refusal, blaming(path):
        normalise(read_geometry(path))
    assert "\n" not in str(refusal.value)
