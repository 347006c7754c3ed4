"""A view of a stand-in is where NumPy's would be, at every size that its formula accepts."""

import itertools

import numpy as np

from cupynn.runtime.formulas import derive
from cupynn.runtime.stand_in import StandIn

VALUES = np.zeros((12, 3), np.float32)


def test_slices_of_unknown_size():
    ends = [lambda n: None, lambda n: 2, lambda n: -3, lambda n: n // 2, lambda n: 4 - n, lambda n: 2 * n]
    compared = 0
    for start, stop, step in itertools.product(ends, ends, [None, 2, -1, -3]):

        def key(n, start=start, stop=stop, step=step):
            return slice(start(n), stop(n), step), -1

        def place(numbers, key=key):
            view = StandIn(VALUES.ctypes.data, (numbers[0], 3), VALUES.dtype)[key(numbers[0])]
            return view.address, view.shape, view.strides, view.flags.c_contiguous

        for formula, n in itertools.product([derive(place, (2,)), derive(place, (9,))], range(13)):
            if (found := formula((n,))) is not None:
                view, compared = VALUES[:n][key(n)], compared + 1
                assert found[1] == view.shape and found[3] == view.flags.c_contiguous
                assert not view.size or found[0] == view.ctypes.data
                assert view.size < 2 or found[2] == view.strides
    assert compared > 1000
