from contextlib import nullcontext

import pytest

from cupynn.autodiff.fusion import deferred


@pytest.fixture(params=["eager", "deferred"])
def mode(request):
    """Makes the context in which operations run."""
    return deferred if request.param == "deferred" else nullcontext


@pytest.fixture
def launches(gpu, monkeypatch):
    """The entry point of every kernel launched on `gpu`, in order."""
    entries, launch = [], gpu.launch

    def counted(kernel, *arguments, **options):
        entries.append(kernel.entry)
        launch(kernel, *arguments, **options)

    monkeypatch.setattr(gpu, "launch", counted)
    return entries
