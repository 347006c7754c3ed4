"""Saves frames as a `transforms.json`, for the tests that read one."""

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
