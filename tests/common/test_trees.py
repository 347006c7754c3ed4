from collections import OrderedDict, defaultdict, namedtuple

import numpy as np

import cupynn as cn
from cupynn.autodiff.capture.arguments import Arguments
from cupynn.common import trees
from cupynn.training.parts import Parts

Pair = namedtuple("Pair", "first second")


def nested(a, b, c, d):
    return {"z": [a, None, ()], 7: Pair(OrderedDict(k=b), defaultdict(list, m=(c, d)))}


def test_other_leaves_go_into_the_same_containers():
    leaves, layout = trees.flatten(nested(1, 2, 3, 4))
    tree = trees.unflatten(layout, "abcd")
    assert leaves == [1, 2, 3, 4] and repr(tree) == repr(nested(*"abcd"))


def test_paths_name_the_parts_of_a_model():
    arrays = [cn.zeros(2, device="cpu") for _ in range(4)]
    assert list(Parts(nested(*arrays)).named) == ["z.0", "7.0.k", "7.1.m.0", "7.1.m.1"]
    assert list(Parts(arrays[0]).named) == ["params"]


def test_subclasses_can_be_leaves():
    ordered = OrderedDict(k=1)
    assert trees.flatten([Pair(ordered, {"k": 2})], subclasses=False)[0] == [ordered, 2]
    assert Arguments(([ordered],), {}).opaque is OrderedDict


def test_arguments_are_rebuilt_around_other_arrays_and_numbers():
    arguments = Arguments((Pair(np.zeros(2), 0.5), None, "mode"), {"more": [3, True, np.ones(1)]})
    assert arguments.numbers == [0.5, 3] and arguments.opaque is None
    assert arguments.rebuilt("AB", "xy") == ([Pair("A", "x"), None, "mode"], {"more": ["y", True, "B"]})
    assert Arguments((), {}).rebuilt([], []) == ([], {})


def test_signatures_tell_structures_apart_but_not_numbers():
    calls = [((1,), {}), ((1.0,), {}), (([1],), {}), (((1,),), {}), ((1, None), {}), (({"k": 1},), {}), ((), {"k": 1})]
    signatures = {Arguments(*call).signature for call in calls}
    assert len(signatures) == len(calls) and Arguments((), {"k": 2}).signature in signatures
