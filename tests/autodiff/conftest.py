from contextlib import nullcontext

import pytest

from cupynn.autodiff.lazy.fusion import deferred


@pytest.fixture(params=["eager", "deferred"])
def mode(request):
    """Makes the context in which operations run."""
    return deferred if request.param == "deferred" else nullcontext


@pytest.fixture
def launches(gpu, monkeypatch):
    """The entry point of every kernel launched on `gpu`, in order."""
    entries, launch_all = [], gpu.launch_all

    def counted(launches):
        entries.extend(launch.kernel.entry for launch in launches)
        launch_all(launches)

    monkeypatch.setattr(gpu, "launch_all", counted)
    return entries
