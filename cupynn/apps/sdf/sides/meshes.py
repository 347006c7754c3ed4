"""The skin of a mesh whose faces may be doubled, loose, turned over, or inside one another.

Closed parts are counted exactly, along lines. The other parts face the side from which more of them can be seen, and
the generalised winding number carries them across their gaps and holes.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cupynn.apps.sdf.geometry import Mesh
from cupynn.apps.sdf.sides.lines import Crossings, cross
from cupynn.apps.sdf.sides.parts import Parts, split
from cupynn.apps.sdf.sides.skin import Skin, one_sidedness, skin
from cupynn.apps.sdf.surface import components
from cupynn.apps.sdf.winding import BLUR, interpolate, winding_numbers

_INWARD = 0.65  # A mesh faces inward if this much of what can be seen from outside is backs. For a sheet it is 1/2.
_SHEET = 0.6  # Open parts that are more one-sided than this enclose nothing.
_HIDDEN = 0.05  # A part is hidden if less of it can be seen.


def mesh_skin(mesh: Mesh, count: int, rng: np.random.Generator, *, keep_sides: bool, keep_open: bool) -> Skin:
    """About `count` points, less those that are buried. `mesh` lies in the unit cube."""
    parts = split(mesh)
    lines = cross(parts.mesh, parts.vectors, count, rng)
    found = _skin(parts, lines, keep_sides, keep_open, rng)
    if parts.branches and not (keep_sides or keep_open) and (parts.is_uneven or 0.01 < _backs_seen(lines) < 0.99):
        # Parts that were joined wrongly leave skin inside the solid. Their pieces can each be judged by sight.
        pieces = split(mesh, cut=_in_sight(parts.mesh, lines))
        other = _skin(pieces, cross(pieces.mesh, pieces.vectors, count, rng), keep_sides, keep_open, rng)
        if other.areas.sum() < 0.98 * found.areas.sum():
            parts, found = pieces, other
    if len(found.points) < count / 4:  # Most faces are buried, as in a heap of cubes.
        lines = cross(parts.mesh, parts.vectors, count * min(count // (2 * len(found.points)), 16), rng)
        found = _skin(parts, lines, keep_sides, keep_open, rng)
    return found


def _in_sight(mesh: Mesh, lines: Crossings) -> np.ndarray:
    """Whether each face is connected to one that can be seen, as those of a cavity are not."""
    piece = components(mesh)[mesh.faces[:, 0]]
    return np.isin(piece, piece[lines.faces[np.logical_or(*lines.seen())]])


def _skin(parts: Parts, lines: Crossings, keep_sides: bool, keep_open: bool, rng: np.random.Generator) -> Skin:
    part = parts.part[lines.faces]
    closed, inward = parts.closed[part], _backs_seen(lines) > _INWARD
    sides = np.full(len(part), -1 if inward and not keep_sides else 1)
    if not keep_sides and not closed.all():
        sides = _open_sides(lines, part, ~closed, sides, parts.is_cut)
    loose = _first_at_stop(lines, ~closed & (sides != 0), sides)
    is_sheet = keep_open or one_sidedness(sides[loose, None] * lines.normals[loose], np.ones(loose.sum())) > _SHEET
    loose &= not is_sheet
    winding = _winding(lines, sides * loose)
    enclosed = _enclosed(lines, sides * loose, winding) if closed.any() and loose.any() else np.zeros(len(part))
    if not keep_sides:
        sides = _closed_sides(lines, parts, sides, enclosed)

    beyond = int(inward and keep_sides and (not is_sheet or parts.volumes[parts.closed].sum() < 0))
    normals, forward = sides[:, None] * lines.normals, lines.entering == (sides > 0)
    before, after, _ = lines.counts(sides * closed)
    front, back = beyond + np.where(forward, before, after), beyond + np.where(forward, after, before)
    # Open parts may enclose the solid around a cavity.
    around = closed & (sides * parts.volumes[part] < 0) & (_means(part, enclosed) > 0.5)
    if not keep_sides:  # Where a part passes through itself, a piece of it is inside out.
        everted = closed & (front + around < 0) & (back + around <= 0)
        normals[everted], forward = -normals[everted], forward ^ everted
        front, back = np.where(everted, [abs(back), -front], [front, back])
    buried = front > 0
    if loose.any():
        # A line that passes through a hole miscounts, and the blurred number cannot see into a narrow slit.
        before, after, left_over = lines.counts(sides * loose)
        counted = front + np.where(forward, before, after - left_over)  # From the end of the line that the front faces.
        blurred = front + interpolate(winding, lines.points + BLUR * normals)
        is_sure = (left_over == 0) | (closed & (not beyond))  # A closed part may itself be the lid of an open one.
        buried = (is_sure & (counted > 0) & (blurred > 0.25)) | ((left_over != 0) & (blurred > 0.6))
    buried |= sides == 0
    kept = rng.permutation(np.flatnonzero(_first_at_stop(lines, lines.steep & ~buried, 0)))
    if not len(kept):
        raise ValueError("none of the faces borders on the outside")
    found = skin(
        lines.points[kept],
        normals[kept],
        np.full(len(kept), lines.area),
        buried=lines.points[buried & lines.steep],
        sheets=np.where(closed, back + around <= 0, is_sheet)[kept],
        doubtful=~closed[kept] & (not is_sheet),
        beyond=beyond,
    )
    return replace(found, turned=inward and not keep_sides)


def _backs_seen(lines: Crossings) -> float:
    """Their share of what can be seen. One that has a front in the same place does not count: it is double-sided."""
    front_seen, back_seen = lines.seen()
    backs = np.zeros(2 * len(lines.stop), bool)  # For each stop, as seen from either end of its line.
    backs[(2 * lines.stop + ~lines.entering)[back_seen]] = True
    backs[(2 * lines.stop + lines.entering)[front_seen]] = False
    return int(backs.sum()) / (2 * int(lines.line[-1] + 1))


def _first_at_stop(lines: Crossings, chosen: np.ndarray, sides: np.ndarray | int) -> np.ndarray:
    """Of the chosen crossings in one place, that with the first face; if `sides` are given, one for each way."""
    rows = np.flatnonzero(chosen)
    rows = rows[np.argsort(lines.faces[rows], kind="stable")]
    keys = 3 * lines.stop + np.where(lines.entering, sides, -sides)
    first = np.zeros(len(chosen), bool)
    first[rows[np.unique(keys[rows], return_index=True)[1]]] = True
    return first


def _winding(lines: Crossings, sides: np.ndarray) -> np.ndarray:
    rows = lines.steep & (sides != 0)
    return winding_numbers(lines.points[rows], lines.area * sides[rows, None] * lines.normals[rows])


def _means(part: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each crossing, the mean over its part."""
    return np.bincount(part, values)[part] / np.bincount(part)[part]


def _open_sides(lines: Crossings, part: np.ndarray, is_open: np.ndarray, sides: np.ndarray, is_cut: bool) -> np.ndarray:
    """Turns the open parts outward, and gives 0 to walls that stand inside the solid."""
    front, back = (_means(part, seen) for seen in lines.seen())
    hidden = is_open & (front + back < _HIDDEN)
    sides = np.where(is_open & ~hidden & (abs(front - back) > 0.05 * (front + back)), np.sign(front - back), sides)
    sides = sides.astype(np.intp)
    if not hidden.any():
        return sides

    def in_front(winding: np.ndarray, way: int) -> np.ndarray:
        return _means(part, interpolate(winding, lines.points + way * BLUR * sides[:, None] * lines.normals))

    # A hidden part may line a hollow, whose visible rim says which side is out. If not, it keeps the side that it has.
    outer = sides * _first_at_stop(lines, is_open & ~hidden, sides)
    visible = _winding(lines, outer)
    sides = np.where(hidden & (in_front(visible, 1) > in_front(visible, -1) + 0.1), -sides, sides)
    whole = _winding(lines, sides * _first_at_stop(lines, is_open, sides))
    inside, is_wall = hidden & (in_front(visible, 0) > 0.85), in_front(whole, 1) > 0.35
    if is_cut:  # The blurred number cannot tell that a wall just under the surface is inside.
        before, after, left_over = lines.counts(outer)
        inside |= hidden & (_means(part, (np.minimum(before, after) > 0) & (left_over == 0)) > 0.7)
    if is_cut and inside.any():  # Among many walls that face any way, a few seem to line a hollow by chance.
        is_lining = (abs(in_front(whole, 1)) < 0.35) & (abs(in_front(whole, -1) - 1) < 0.35)
        is_wall |= is_lining[inside].mean() < 0.6
    return np.where(inside & is_wall, 0, sides)


def _enclosed(lines: Crossings, sides: np.ndarray, winding: np.ndarray) -> np.ndarray:
    """The open parts' winding number at each crossing. Just under them, only a line that meets no hole can tell it."""
    before, after, left_over = lines.counts(sides)
    blurred = interpolate(winding, lines.points)
    return np.where((left_over == 0) & (np.minimum(before, after) > 0), np.maximum(blurred, 1), blurred)


def _closed_sides(lines: Crossings, parts: Parts, sides: np.ndarray, enclosed: np.ndarray) -> np.ndarray:
    """Turns the closed parts that face inward, unless they lie wholly inside others and so are cavities."""
    part = parts.part[lines.faces]
    closed = parts.closed[part]
    inward = closed & (sides * parts.volumes[part] < 0)
    if not inward.any():
        return sides
    before, after, _ = lines.counts(sides * (closed & ~inward))
    within = np.minimum(before, after) + enclosed > 0.75
    return np.where(inward & (_means(part, within) < 0.95), -sides, sides)
