from dataclasses import replace

import pytest

from cupynn.apps.sdf import fit, guide, shape


@pytest.fixture
def fewer_points(monkeypatch):
    monkeypatch.setattr(shape, "MESH_SAMPLES", 20_000)
    monkeypatch.setattr(guide, "_DISKS", 8_000)


@pytest.fixture
def small_recipes(monkeypatch, fewer_points):
    """Small enough for the host build of the kernels."""
    small = replace(fit.CPU_RECIPE, steps=150, batch_size=1024, levels=3, resolution=24, guide_cells=32, mesh_side=48)
    monkeypatch.setattr(fit, "CPU_RECIPE", small)
    monkeypatch.setattr(fit, "GPU_RECIPE", replace(small, steps=6, batch_size=127, mesh_side=9))
