"""What estimators share."""

from __future__ import annotations

from typing import Any

from cupynn.nerfacc.placed import Placed


class AbstractEstimator(Placed):
    """A module that chooses samples on rays, and learns where to put them."""

    def sampling(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def update_every_n_steps(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError
