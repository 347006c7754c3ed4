"""The NumPy twin of marching_cubes.cu. Points are rows of three indices, and positions are in cells."""

from __future__ import annotations

import numpy as np

from cupynn.geometry.cases import CENTRE, FACES, MOST_TRIANGLES, is_ambiguous
from cupynn.geometry.slab import LARGEST, MARGIN, Piece, Slab

_FROM_SITE = (np.arange(8)[:, None] >> np.arange(3) & 1) - 1  # To each corner of its cell.


def run(slab: Slab) -> Piece:
    if np.isnan(slab.values).any():
        slab.refuse_nan(int(np.ravel_multi_index(np.argwhere(np.isnan(slab.values))[0], slab.sites)))
    low_corners = _low_corners(slab).ravel()
    crossed = np.flatnonzero((low_corners != 0) & (low_corners != 255))
    points = np.stack(np.unravel_index(crossed, slab.sites), axis=1) + np.array([slab.first_plane, 0, 0])
    cases = _with_joins(slab, points, low_corners[crossed].astype(np.int32))
    counts, triangles = slab.table[cases, :1], slab.table[cases, 1:].reshape(-1, MOST_TRIANGLES, 3)

    on_edges = (cases[:, None] >> 7 ^ cases[:, None] >> np.array([6, 5, 3])) & 1
    owners, slots = np.nonzero(np.column_stack([on_edges, triangles[:, 0, 0] == CENTRE]))
    slab.check_size(len(slots))
    positions, is_centre = np.empty((len(slots), 3)), slots == CENTRE % 4
    positions[~is_centre] = _on_edges(slab, points[owners[~is_centre]], slots[~is_centre])
    positions[is_centre] = _at_centres(slab, points[owners[is_centre]], triangles[owners[is_centre]])
    shares = positions / (np.array(slab.lattice.sides) - 1)

    names = np.empty((1 + slab.planes, *slab.sites[1:], 4), np.int32)  # With the plane before.
    if slab.names_before is not None:
        names[0] = slab.names_before
    names[1:].reshape(-1, 4)[crossed[owners], slots] = slab.earlier_vertices + np.arange(len(slots))
    cells, ranks = np.nonzero(np.arange(MOST_TRIANGLES) < counts)
    faces = _named(names, crossed[cells], triangles[cells, ranks])
    return Piece((1 - shares) * slab.lattice.lowest + shares * slab.lattice.highest, faces, names[1:])


def _low_corners(slab: Slab) -> np.ndarray:
    """The bits of those of each site's cell."""
    low = np.full([side + 1 for side in slab.sites], slab.is_low_beyond, np.uint8)
    low[1 : 1 + len(slab.values), 1:-1, 1:-1] = slab.values < slab.level
    if slab.plane_before is not None:
        low[0, 1:-1, 1:-1] = slab.plane_before < slab.level
    low = low[:-1] + low[1:] * np.uint8(2)
    low = low[:, :-1] + low[:, 1:] * np.uint8(4)
    return low[:, :, :-1] + low[:, :, 1:] * np.uint8(16)


def _with_joins(slab: Slab, points: np.ndarray, cases: np.ndarray) -> np.ndarray:
    """An ambiguous face joins its low corners if its bilinear interpolant is low at the saddle."""
    for face, corners in enumerate(FACES):
        cells = np.flatnonzero(is_ambiguous(cases, face))
        a, b, c, d = (_values_at(slab, points[cells] + _FROM_SITE[corner]) - slab.level for corner in corners)
        with np.errstate(all="ignore"):
            cases[cells[np.where(a < 0, a * c > b * d, b * d > a * c)]] |= 256 << face
    return cases


def _on_edges(slab: Slab, ends: np.ndarray, axes: np.ndarray) -> np.ndarray:
    is_along, cells = axes[:, None] == np.arange(3), np.array(slab.lattice.sides) - 1
    along = np.maximum(ends[is_along] - 1.0, 0)
    inner = (ends[is_along] > 0) & (ends[is_along] <= cells[axes])
    start, end = (np.clip(_values_at(slab, points[inner]), -LARGEST, LARGEST) for points in (ends - is_along, ends))
    along[inner] += np.clip((slab.level - start) / (end - start), MARGIN, 1 - MARGIN)
    return np.where(is_along, along[:, None], np.clip(ends, MARGIN / 2, cells - MARGIN / 2))


def _at_centres(slab: Slab, points: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    cells, ranks = np.nonzero(triangles[:, :, 0] == CENTRE)
    corners, axes = np.divmod(triangles[cells, ranks, 1], 4)
    sums = np.zeros(points.shape)
    np.add.at(sums, cells, _on_edges(slab, points[cells] + _FROM_SITE[corners], axes))
    return sums / np.bincount(cells)[:, None]


def _values_at(slab: Slab, points: np.ndarray) -> np.ndarray:
    x, y, z = points.T
    values, is_before = np.empty(len(points)), x < slab.first_plane
    values[~is_before] = slab.values[x[~is_before] - slab.first_plane, y[~is_before], z[~is_before]]
    if slab.plane_before is not None:
        values[is_before] = slab.plane_before[y[is_before], z[is_before]]
    return values


def _named(names: np.ndarray, sites: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The numbers of the vertices on those edges of the sites' cells."""
    _, rows, columns, _ = names.shape
    to_owner = _FROM_SITE @ [rows * columns, columns, 1] + rows * columns
    return names.reshape(-1, 4)[sites[:, None] + to_owner[edges // 4], edges % 4]
