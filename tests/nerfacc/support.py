"""Rays of awkward lengths, and plain loops over them."""

import torch

# Empty rays, rays that end with a warp's rows, and rays that cover several warps' rows.
COUNTS = [0, 3, 29, 32, 0, 0, 1, 1, 101, 5, 20, 33, 0]


def packed(device, counts=COUNTS):
    """Ray indices and packed_info."""
    counts = torch.tensor(counts)
    return torch.repeat_interleave(counts).to(device), torch.stack([counts.cumsum(0) - counts, counts], 1).to(device)


def uniform(*shape, device, seed=0, dtype=torch.float64):
    return torch.rand(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed)).to(device)


def by_ray(function, values, counts=COUNTS):
    return torch.cat([function(ray) for ray in values.split(counts) if len(ray)])


def product_before(factors):
    products = [torch.ones_like(factors[0])]
    for factor in factors[:-1]:
        products.append(products[-1] * factor)
    return torch.stack(products)


def with_derivatives(function, *arguments):
    """The results, the gradients of a loss that is not linear in them, and those of the gradients' squares."""
    arguments = [each.detach().requires_grad_() for each in arguments]
    results = function(*arguments)
    loss = sum((each * uniform(*each.shape, device=each.device, seed=i)).sin().sum() for i, each in enumerate(results))
    first = torch.autograd.grad(loss, arguments, create_graph=True)
    return results, first, torch.autograd.grad(sum(each.square().sum() for each in first), arguments)
