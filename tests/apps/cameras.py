"""Saves frames as camera files, for the tests that read one."""

import json

import numpy as np

from cupynn.apps.scene.checks import DISTORTION_KEYS


def write_cameras(path, frames):
    """The frames must have sizes. Masks are left out."""
    path.write_text(json.dumps({"frames": [_entry(frame) for frame in frames]}, allow_nan=False), encoding="utf-8")


def _entry(frame):
    pixels = np.multiply([frame.focal, frame.centre], frame.size).ravel().tolist()
    return {
        "file_path": f"{frame.name}.png",
        "camera_model": "OPENCV_FISHEYE" if frame.fisheye else "OPENCV",
        "is_fisheye": frame.fisheye,
        **dict(zip(("w", "h", "fl_x", "fl_y", "cx", "cy"), (*frame.size, *pixels), strict=True)),
        **dict(zip(DISTORTION_KEYS, map(float, frame.distortion), strict=True)),
        "transform_matrix": [*frame.pose.tolist(), [0.0, 0.0, 0.0, 1.0]],
    }


def projection(frame):
    """K [R | t] as OpenCV has it: y is down, the view is along z, and the middles of pixels are at whole numbers."""
    (fx, fy), (cx, cy) = np.multiply([frame.focal, frame.centre], frame.size)
    to_camera = np.linalg.inv(np.vstack([frame.pose * [1, -1, -1, 1], [0, 0, 0, 1]]))
    return np.array([[fx, 0, cx - 0.5, 0], [0, fy, cy - 0.5, 0], [0, 0, 1, 0], [0, 0, 0, 1]]) @ to_camera


def write_projections(folder, frames, centre, radius, **changes):
    """IDR's file."""
    scale = np.vstack([np.column_stack([radius * np.eye(3), centre]), [0, 0, 0, 1]])
    arrays = {f"world_mat_{i}": projection(frame) for i, frame in enumerate(frames)}
    np.savez(folder / "cameras_sphere.npz", **arrays | {f"scale_mat_{i}": scale for i in range(len(frames))} | changes)
