from tests.torch_bridge.support import cuda, kernels, place  # noqa: F401 (fixtures)
