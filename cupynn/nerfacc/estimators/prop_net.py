"""Sampling with proposal networks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cupynn.common import checks
from cupynn.nerfacc import arguments
from cupynn.nerfacc.data_specs import RayIntervals
from cupynn.nerfacc.estimators.base import AbstractEstimator
from cupynn.nerfacc.pdf import importance_sampling, searchsorted
from cupynn.render.packed import proposals, scans


class PropNetEstimator(AbstractEstimator):
    """Draws samples where small networks predict weight, as Mip-NeRF 360 does.

    Args:
        optimizer, scheduler: Those of the proposal networks, for `update_every_n_steps`.

    Example:
        >>> import cupynn.nerfacc as nerfacc
        >>> nerfacc.PropNetEstimator().device.type
        'cpu'
    """

    def __init__(self, optimizer: torch.optim.Optimizer | None = None, scheduler: Any = None) -> None:
        super().__init__()
        self.optimizer, self.scheduler = optimizer, scheduler
        self.prop_cache: list[tuple[RayIntervals, Any]] = []

    @torch.no_grad()
    def sampling(
        self,
        prop_sigma_fns: Sequence[Callable[[Tensor, Tensor], Tensor]],
        prop_samples: Sequence[int],
        num_samples: int,
        n_rays: int,
        near_plane: float,
        far_plane: float,
        sampling_type: str = "lindisp",
        stratified: bool = False,
        requires_grad: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Gives the starts and the ends of samples, each of shape (n_rays, num_samples).

        Args:
            prop_sigma_fns, prop_samples: For each round, a function from starts and ends to densities, and its samples.
            num_samples, n_rays: The shape of the results.
            near_plane, far_plane: The range of distances.
            sampling_type: The first round is even in distance if this is "uniform", and in its inverse if "lindisp".
            stratified: Whether the samples are shifted at random.
            requires_grad: Whether to keep what `compute_loss` needs.

        Example:
            >>> import cupynn.nerfacc as nerfacc
            >>> nerfacc.PropNetEstimator().sampling([], [], 2, 1, 0.0, 4.0, "uniform")[1].tolist()
            [[2.0, 4.0]]
        """
        if len(prop_sigma_fns) != len(prop_samples):
            raise ValueError(f"expected prop_samples for {len(prop_sigma_fns)} functions, got {len(prop_samples)}")
        cdfs = torch.arange(2.0, device=self.device).repeat(arguments.count("n_rays", n_rays), 1)
        edges = RayIntervals(cdfs)
        for function, count in zip([*prop_sigma_fns, None], [*prop_samples, num_samples], strict=True):
            edges, _ = importance_sampling(edges, cdfs, count, stratified)
            t = _transform_stot(sampling_type, edges.vals, near_plane, far_plane)
            t_starts, t_ends = t[..., :-1], t[..., 1:]
            if function is not None:
                with torch.set_grad_enabled(requires_grad):
                    sigmas = function(t_starts, t_ends)
                    arguments.alike(t_starts, **{"the function's sigmas": sigmas})
                    cdfs = proposals.cdf_of(scans.light_from_densities(t_starts, t_ends, sigmas, None)[1])
            if requires_grad:
                self.prop_cache.append((edges, None if function is None else cdfs))
        return t_starts, t_ends

    @torch.enable_grad()
    def compute_loss(self, trans: Tensor, loss_scaler: float = 1.0) -> Tensor:
        """Gives the loss that trains the proposal networks, and forgets what `sampling` kept.

        Args:
            trans: The transmittances of the final samples, of shape (n_rays, num_samples).
            loss_scaler: What the loss is multiplied by.

        Example:
            >>> import torch, cupynn.nerfacc as nerfacc
            >>> nerfacc.PropNetEstimator().compute_loss(torch.ones(1, 2)).item()
            0.0
        """
        loss = torch.zeros((), device=self.device)
        if not self.prop_cache:
            return loss
        *rounds, (edges, _) = self.prop_cache
        if any(cdfs is None for _, cdfs in rounds):
            raise RuntimeError("expected one call of sampling with requires_grad=True for each loss, got more")
        arguments.alike(edges.vals[..., 1:], trans=trans)
        self.prop_cache.clear()
        cdfs = proposals.cdf_of(trans.detach())
        return sum((_pdf_loss(edges, cdfs, *each).mean() for each in rounds), loss) * loss_scaler

    def update_every_n_steps(self, trans: Tensor, requires_grad: bool = False, loss_scaler: float = 1.0) -> float:
        """Steps the scheduler, and if asked, first the optimizer. Returns the loss, or 0.

        Args:
            trans, loss_scaler: As in `compute_loss`.
            requires_grad: Whether to train the proposal networks. It must be what `sampling` was given.

        Example:
            >>> import torch, cupynn.nerfacc as nerfacc
            >>> nerfacc.PropNetEstimator().update_every_n_steps(torch.ones(1, 2))
            0.0
        """
        if requires_grad:
            return self._update(trans, loss_scaler)
        if self.scheduler is not None:
            self.scheduler.step()
        return 0.0

    def _update(self, trans: Tensor, loss_scaler: float = 1.0) -> float:
        if self.optimizer is None or not self.prop_cache:
            raise RuntimeError("training the proposals needs an optimizer, and sampling with requires_grad=True")
        loss = self.compute_loss(trans, loss_scaler)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()
        return loss.item()


def get_proposal_requires_grad_fn(target: float = 5.0, num_steps: int = 1000) -> Callable[[int], bool]:
    """A function that says in which steps to train the proposals. The pause grows to `target` over `num_steps`."""
    waited = 0

    def is_due(step: int) -> bool:
        nonlocal waited
        due = waited > target * min(step / num_steps, 1.0)
        waited = 1 if due else waited + 1
        return due

    return is_due


def _transform_stot(transform_type: str, s_vals: Tensor, t_min: float | Tensor, t_max: float | Tensor) -> Tensor:
    by_disparity = checks.one_of("uniform", "lindisp")("sampling_type", transform_type) == "lindisp"
    if by_disparity and not isinstance(t_min, Tensor):
        checks.positive('near_plane, with "lindisp",', t_min)
    return proposals.distances(s_vals, t_min, t_max, by_disparity=by_disparity)


def _pdf_loss(
    segments_query: RayIntervals, cdfs_query: Tensor, segments_key: RayIntervals, cdfs_key: Tensor, eps: float = 1e-7
) -> Tensor:
    if segments_query.vals.ndim < 2:
        raise ValueError("expected dense intervals, of shape (n_rays, n + 1)")
    return proposals.excess(cdfs_query, cdfs_key, *searchsorted(segments_key, segments_query), eps)
