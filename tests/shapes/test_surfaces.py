"""Every way in which a file stores a surface gives that surface, or a refusal that names it."""

import io
import struct

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import DataError
from feedline.codecs import SHAPES
from feedline.codecs.surfaces import Mesh
from feedline.datamodules import PointCloudDataModule, VoxelDataModule
from support.shapes import write

# An L of area 0.76 that no fan from its first corner covers, a dart of 0.5 and a triangle of 0.5.
CORNERS = [(2, 0, 0), (2, 0.2, 0), (0.2, 0.2, 0), (0.2, 2, 0), (0, 2, 0), (0, 0, 0)]
CORNERS += [(0, 0, 1), (1, 0.5, 1), (2, 0, 1), (1, 1, 1), (0, 0, 2), (1, 0, 2), (0, 1, 2)]
FACES = [(0, 1, 2, 3, 4, 5), (6, 7, 8, 9), (10, 11, 12)]
SQUARES = [(x, y, 0) for x in range(3) for y in (1, 0)]


def rows(items, prefix=""):
    return "".join(f"{prefix}{' '.join(map(str, item))}\n" for item in items)


def counted(faces):
    return [(len(face), *face) for face in faces]


def off(corners=CORNERS, faces=FACES, keyword="OFF", after=()):
    body = rows((*corner, *after) for corner in corners) + rows((*face, *after) for face in counted(faces))
    return f"{keyword}\n{len(corners)} {len(faces)} 0\n{body}"


def obj(corners=CORNERS, faces=FACES, form="{0}"):
    return rows(corners, "v ") + rows(([form.format(each + 1) for each in face] for face in faces), "f ")


def ply(corners=CORNERS, faces=FACES, order=None, element="face", name="vertex_indices", more="", tail=""):
    form = {None: "ascii", "<": "binary_little_endian", ">": "binary_big_endian"}[order]
    header = f"ply\nformat {form} 1.0\ncomment café\nelement vertex {len(corners)}\n"
    header += "".join(f"property double {axis}\n" for axis in "xyz")
    header += f"element {element} {len(faces)}\nproperty list uchar int {name}\n{more}end_header\n"
    if order is None:
        return header + rows(corners) + rows(counted(faces)) + tail
    body = b"".join(struct.pack(f"{order}B{len(face)}i", len(face), *face) for face in faces)
    return header.encode() + np.array(corners, f"{order}f8").tobytes() + body


def relative_obj():
    parts = (rows([CORNERS[each] for each in face], "v ") + rows([range(-len(face), 0)], "f ") for face in FACES)
    return "".join(f"o part\n{part}" for part in parts)


def facets(triangles):
    loops = (f"facet normal 0 0 1\nouter loop\n{rows(each, 'vertex ')}endloop\nendfacet\n" for each in triangles)
    return f"solid a\n{''.join(loops)}endsolid a\n"


def decoded(name, content):
    return SHAPES[name[1:]](content.encode() if isinstance(content, str) else content)


def upward_area(mesh):
    """Signed and unsigned, so that a face which overshoots or is wound backwards shows."""
    assert isinstance(mesh, Mesh)
    crosses = trimesh.triangles.cross(mesh.vertices[mesh.faces])[:, 2] / 2
    return crosses.sum(), abs(crosses).sum()


EDGES = {"more": "element edge 1\nproperty int vertex1\nproperty int vertex2\n", "tail": "0 1\n"}
SAME_SURFACE = {
    "off": ("a.off", off()),
    "off with colours": ("a.off", off(keyword="COFF", after=(255, 0, 0, 255))),
    "off with normals": ("a.off", off(keyword="NOFF", after=(0, 0, 1))),
    "off with a line": ("a.off", off(faces=[(0, 1), *FACES])),
    "obj": ("a.obj", obj()),
    "obj with textures": ("a.obj", "vt 0 0\nvn 0 0 1\n" + obj(form="{0}/1/1")),
    "obj with normals only": ("a.obj", "vn 0 0 1\n" + obj(form="{0}//1")),
    "obj with relative indices": ("a.obj", relative_obj()),
    "obj with continued lines": ("a.obj", obj().replace("f 1 2 ", "f 1 2 \\\r\n") + "l 1 2 # an edge\n"),
    "obj in capitals": ("a.obj", obj().upper()),
    "ply": ("a.ply", ply()),
    "ply with edges": ("a.ply", ply(**EDGES)),
    "ply with blank lines": ("a.ply", "\ufeff" + ply(name="vertex_index").replace("\n", " \r\n\r\n")),
    "little-endian ply": ("a.ply", ply(order="<")),
    "big-endian ply": ("a.ply", ply(order=">", element="Face")),
}


@pytest.mark.parametrize(("name", "content"), SAME_SURFACE.values(), ids=SAME_SURFACE)
def test_concave_and_mixed_faces(name, content):
    assert upward_area(decoded(name, content)) == pytest.approx((1.76, 1.76))


@pytest.mark.parametrize("order", [None, "<"])
@pytest.mark.parametrize("strips", [[(0, 1, 2, 3, 4, 5)], [(0, 1, 2, -1, 2, 1, 3, -1, 2, 3, 4, 5, -1)]])
def test_triangle_strips(order, strips):
    assert upward_area(decoded("a.ply", ply(SQUARES, strips, order, "tristrips"))) == pytest.approx((2, 2))


def test_text_stl_in_capitals_and_in_several_solids():
    triangle = [CORNERS[-3:]]
    assert upward_area(decoded("a.stl", 2 * facets(triangle).upper())) == pytest.approx((1, 1))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.floats(0.1, 1), min_size=4, max_size=12),
    st.sampled_from([("a.off", off), ("a.obj", obj), ("a.ply", ply)]),
    st.integers(0, 99),
)
def test_any_star_in_any_plane_keeps_its_area(radii, form, seed):
    angles = np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    flat = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), 0 * angles])
    turn = np.linalg.qr(np.random.default_rng(seed).normal(size=(3, 3)))[0]
    mesh = decoded(form[0], form[1]((flat @ turn).tolist(), [range(len(radii))]))
    area = np.dot(radii, np.roll(radii, 1)) * np.sin(angles[1]) / 2
    assert upward_area(Mesh(mesh.vertices @ turn.T, mesh.faces)) == pytest.approx((area, area), rel=1e-3)


REFUSED = [
    ("a.obj", rows(SQUARES, "v ") + "cstype bezier\ndeg 1 1\nsurf 0 1 0 1 1 2 3 4\nend\n", "free-form surface"),
    ("a.obj", rows(SQUARES, "v ") + "l 1 2 3\n", "lines and no faces"),
    ("a.obj", rows(SQUARES, "v ") + "vt 0 0\n", "texture coordinates and no faces"),
    ("a.obj", rows(SQUARES, "v ") + "f 0 1 2\n", "counts from 1"),
    ("a.obj", rows(SQUARES, "v ") + "f -9 1 2\n", "does not have"),
    ("a.obj", rows(SQUARES, "v ") + "f 1 2\n", "three corners"),
    ("a.obj", "f 1 2 3\n", "does not have"),
    ("a.off", off(keyword="4OFF", after=(1,)), "other than three coordinates"),
    ("a.off", "OFF BINARY\n\0\0\0\3", "in binary"),
    ("a.off", off().replace("4 6 7 8 9", "4 6 7 8"), "corners that it counts"),
    ("a.off", off().replace("13 3 0", "13 0 0"), "counts 13 rows, and 16 follow"),
    ("a.ply", ply(element="polygon"), "element 'polygon'"),
    ("a.ply", ply(faces=[], **EDGES), "element 'edge'"),
    ("a.ply", ply(faces=[(0, 1, 99)]), "does not have"),
    ("a.ply", ply(order="<")[:-3], "cut short"),
    ("a.ply", ply(order="<").replace(b"face 3", b"face 0"), "more than its header counts"),
    ("a.ply", ply().replace("face 3", "face 0"), "more than its header counts"),
    ("a.ply", ply(order="<").replace(b"face 3", b"face 9999999999"), "cut short"),
    ("a.stl", facets(3 * [CORNERS[6:10]]), "not of triangles"),
    ("a.stl", facets([CORNERS[-3:]])[:-11], "cut short"),
]


@pytest.mark.parametrize("module", [PointCloudDataModule, VoxelDataModule])
@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[f"{case[0]} {case[2]}" for case in REFUSED])
def test_other_surfaces_are_refused_by_name(tmp_path, module, name, content, message):
    with pytest.raises(DataError, match=f"{name}: .*{message}"):
        module(train=write(tmp_path / "shapes" / name, content).parent).setup()


@pytest.mark.parametrize(("kind", "form"), [("off", off), ("obj", obj), ("ply", ply)])
def test_convex_faces_come_in_the_order_that_stored_runs_sampled_them_in(kind, form):
    pentagons = [(0, 1, 3, 5, 4)] * (kind != "off")  # which trimesh alone cannot read
    content = form(SQUARES, [(0, 1, 3, 2), (2, 3, 5), *pentagons, (2, 5, 4)])
    ours, theirs = (
        decoded(f"a.{kind}", content),
        trimesh.load(io.BytesIO(content.encode()), kind, process=False),
    )
    assert ours.vertices[ours.faces].tolist() == theirs.triangles.tolist()
