"""docs/api.md pins the public names, their signatures and the commands' flags.

A failure here means that the surface changed. An addition goes on that page; anything else breaks somebody's program.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import click
import pytest
import torch

import cupynn as cn
import cupynn.apps
import cupynn.nerfacc
import cupynn.render
import cupynn.tinycudann
import cupynn.torch
from cupynn.cli import main

MODULES = {
    "cupynn": cn,
    **{f"cupynn.{name}": getattr(cn, name) for name in ("linalg", "random", "losses", "optimizers")},
    **{module.__name__: module for module in (cupynn.torch, cupynn.tinycudann, cupynn.apps, cupynn.render)},
    **{module.__name__: module for module in (cupynn.nerfacc, cupynn.nerfacc.v03)},
}
# Listed without a signature: types that users do not call, and second names.
BARE = {"cupynn.Array", "cupynn.optimizers.Optimizer", "cupynn.Adam"}
BARE |= {f"cupynn.linalg.{name}" for name in "cross matmul matrix_transpose outer tensordot vecdot".split()}
BARE |= {f"cupynn.{name}" for name in cn.__all__ if getattr(getattr(cn, name), "__name__", name) != name}
BARE |= {f"cupynn.Array.{name}" for name in cn.__all__ if vars(cn.Array).get(name, name) is getattr(cn, name)}
BARE |= {f"cupynn.nerfacc.{name}" for name in "ContractionType OccupancyGrid ray_marching v03.ContractionType".split()}
# What our own layers and PyTorch use. They have no underscore, and are not promised.
INTERNAL = {"cupynn.Array.memory", "cupynn.Array.traced", "cupynn.torch.Field.extra_repr"}
INTERNAL |= {"cupynn.torch.GradientReducer.average", "cupynn.torch.GradientReducer.broadcast"}
PLACEMENT = {"n_dims_to_encode", "dims_to_encode_begin"}  # Of every encoding; the page says so once.


def listed():
    """The code in each table's first column, under the name in its heading."""
    entries, prefix = set(), ""
    for line in (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8").splitlines():
        if line.startswith("#"):
            prefix = "".join(f"{name}." for name in re.findall(r"`(.+)`", line))
        elif line.startswith("|"):
            entries |= {prefix + code for code in re.findall(r"`(.+?)`", line.split("|")[1])}
    return entries


def entry(name, value):
    if name in BARE or not callable(value) or value.__module__.startswith("numpy"):
        return name
    parameters = inspect.signature(value).parameters
    assert {parameters[key].default for key in PLACEMENT & set(parameters)} <= {None}
    kept = [
        parameter.replace(annotation=parameter.empty) for key, parameter in parameters.items() if key not in PLACEMENT
    ]
    return name + str(inspect.Signature(kept)).replace("'", '"')


def members(name, instance):
    own = [cls for cls in type(instance).__mro__ if cls.__module__.startswith("cupynn")]
    keys = {key for cls in own for key in vars(cls)} | set(getattr(instance, "__dict__", ()))
    keys &= set(dir(instance))  # An Array has stand-ins for NumPy's other attributes, which only give advice.
    if isinstance(instance, torch.nn.Module):
        keys = (keys | set(dict(instance.named_parameters()))) - {"training"}
    for key in keys:
        if (not key.startswith("_") or name + key == "cupynn.Field__call__") and f"{name}.{key}" not in INTERNAL:
            yield entry(f"{name}.{key}", getattr(instance, key)) if is_method(instance, key) else f"{name}.{key}"


def is_method(instance, key):
    return inspect.isroutine(getattr(type(instance), key, None))


def commands(path, command):
    context = click.Context(command)
    words = [
        word
        for parameter in command.params
        for word in (parameter.opts if isinstance(parameter, click.Option) else parameter.get_usage_pieces(context))
    ]
    if words or not isinstance(command, click.Group):
        yield " ".join([path, *words])
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(f"{path} {name}", child)


def test_the_page_lists_exactly_the_public_surface():
    network = cn.MLP(16, 1)
    field = cn.Field(2, 1, network=network, device="cpu")
    cameras = cupynn.render.Cameras(torch.eye(4)[None], (1, 1), 1.0)
    instances = {
        "cupynn.render.Cameras": cameras,
        "cupynn.render.Photos": cupynn.render.Photos(cameras, torch.ones(1, 1, 1, 3)),
        "cupynn.render.OccupancyGrid": cupynn.render.OccupancyGrid((0, 1), 1, device="cpu"),
        "cupynn.Field": field,
        "cupynn.Array": field.params,
        "cupynn.Trainer": cn.Trainer(field, "L2"),
        "cupynn.custom_vjp": cn.custom_vjp(cn.sin),
        "cupynn.random.Generator": cn.random.Generator(0, "cpu"),
        "cupynn.torch.Field": cupynn.torch.Field(2, 1, network=network, device="cpu"),
        "cupynn.torch.GradientReducer": object.__new__(cupynn.torch.GradientReducer),
    }
    actual = {
        entry(f"{name}.{key}", getattr(module, key)) for name, module in MODULES.items() for key in module.__all__
    }
    actual |= {member for name, instance in instances.items() for member in members(name, instance)}
    actual |= set(commands("cupynn", main))
    differences = {"not on the page": sorted(actual - listed()), "not in the code": sorted(listed() - actual)}
    assert not any(differences.values()), differences


@pytest.mark.parametrize("module", [cn, cn.optimizers, cn.losses], ids=lambda module: module.__name__)
def test_a_config_has_its_arguments_and_no_other_member(module):
    for config in filter(dataclasses.is_dataclass, (getattr(module, name) for name in module.__all__)):
        assert {name for name in dir(config) if not name.startswith("_")} <= set(inspect.signature(config).parameters)
        assert config.__dataclass_params__.frozen


def test_the_drop_ins_members():
    encoding, network = {"otype": "Identity"}, {"n_neurons": 16, "n_hidden_layers": 1}
    shared = (
        "n_input_dims n_output_dims seed dtype params loss_scale jit_fusion native_tcnn_module forward(x) extra_repr()"
        " explain()"
    )
    modules = {
        cupynn.tinycudann.Encoding(2, encoding): "encoding_config precision",
        cupynn.tinycudann.Network(2, 1, network): "network_config",
        cupynn.tinycudann.NetworkWithInputEncoding(2, 1, encoding, network): "encoding_config network_config",
    }
    for module, own in modules.items():
        assert set(members("", module)) == {f".{name}" for name in f"{shared} {own}".split()}
