"""The methods of `Field` that evaluate it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from cupynn.autodiff.array import Array, ArrayLike
from cupynn.fields import queries
from cupynn.fields.arrays import ARRAYS


class Evaluation:
    # Not an ABC, whose metaclass would slow every `isinstance(x, Field)`.

    def __call__(
        self,
        x: ArrayLike,
        params: ArrayLike | None = None,
        *,
        count: ArrayLike | None = None,
        max_level: ArrayLike | None = None,
    ) -> Array:
        """Evaluates the field, which has D inputs and O outputs.

        Args:
            x: The points, of shape (..., D), as a list or an array of any library, dtype and device.
            params: Parameters to use in place of the field's own, of shape (n_params,).
            count: How many of the points are in use, as an integer or an array with one, such as `samples.count`. The
                later points are skipped, and give zeros.
            max_level: Replaces the field's `max_level` for this call: a value for each point, of shape (...) or
                (..., 1), or one for all. There is no derivative in it.

        Returns:
            The values, of shape (..., O), on the field's device.

        Example:
            >>> field = cn.Field(2, 3, network=cn.MLP(16, 1))
            >>> x = cn.random.uniform(size=(8, 2))
            >>> field(x).shape
            (8, 3)
            >>> gradient = cn.grad(lambda params: cn.mean(field(x, params)))(field.params)
            >>> gradient.shape == field.params.shape
            True
        """
        if type(x) is Array and params is None and count is None and max_level is None:
            return self._values(x)
        return queries.value(ARRAYS, *self._operands(x, params, count, max_level))

    def value_and_grad(
        self,
        x: ArrayLike,
        params: ArrayLike | None = None,
        *,
        output: int | None = 0,
        count: ArrayLike | None = None,
        max_level: ArrayLike | None = None,
    ) -> tuple[Array, Array]:
        """Evaluates the field, which has D inputs and O outputs, together with its gradient in `x`.

        One output's gradient takes a single pass. A loss may use both results, as an eikonal loss does.

        Args:
            x: The points, of shape (..., D), as a list or an array of any library, dtype and device.
            params: Parameters to use in place of the field's own, of shape (n_params,).
            output: Which output to differentiate, or None for all of them.
            count: How many of the points are in use, as an integer or an array with one, such as `samples.count`. The
                later points are skipped, and give zeros.
            max_level: Replaces the field's `max_level` for this call: a value for each point, of shape (...) or
                (..., 1), or one for all. There is no derivative in it.

        Returns:
            `(values, gradient)`, of shapes (..., O) and (..., D). With `output=None` the gradient is (..., O, D).

        Example:
            >>> field = cn.Field(2, 3, network=cn.MLP(16, 1))
            >>> x = cn.random.uniform(size=(8, 2))
            >>> [result.shape for result in field.value_and_grad(x)]
            [(8, 3), (8, 2)]
            >>> [result.shape for result in field.value_and_grad(x, output=None)]
            [(8, 3), (8, 3, 2)]
        """
        return queries.value_and_grad(ARRAYS, *self._operands(x, params, count, max_level), output=output)

    def value_grad_laplacian(
        self,
        x: ArrayLike,
        params: ArrayLike | None = None,
        *,
        output: int | None = 0,
        axes: Iterable[int] | None = None,
        count: ArrayLike | None = None,
        max_level: ArrayLike | None = None,
    ) -> tuple[Array, Array, Array]:
        """Evaluates the field, which has D inputs and O outputs, together with its gradient and Laplacian in `x`.

        A grid needs `interpolation="Cubic"`, and a network a smooth activation, for the Laplacian to be continuous.

        Args:
            x: The points, of shape (..., D), as a list or an array of any library, dtype and device.
            params: Parameters to use in place of the field's own, of shape (n_params,).
            output: Which output to differentiate, or None for all of them.
            axes: The inputs whose second derivatives the Laplacian sums, by default all. The gradient covers every
                input in any case.
            count: How many of the points are in use, as an integer or an array with one, such as `samples.count`. The
                later points are skipped, and give zeros.
            max_level: Replaces the field's `max_level` for this call: a value for each point, of shape (...) or
                (..., 1), or one for all. There is no derivative in it.

        Returns:
            `(values, gradient, laplacian)`, of shapes (..., O), (..., D) and (...). With `output=None` the last two are
            (..., O, D) and (..., O).

        Example:
            The residual of the heat equation, where the inputs are x, y and time:

            >>> field = cn.Field(3, 1, network=cn.MLP(16, 1, "Tanh"))
            >>> u, gradient, laplacian = field.value_grad_laplacian(cn.random.uniform(size=(8, 3)), axes=(0, 1))
            >>> (gradient[:, 2] - laplacian).shape
            (8,)
        """
        return queries.value_grad_laplacian(
            ARRAYS, *self._operands(x, params, count, max_level), output=output, axes=axes
        )

    def value_grad_hessian(
        self,
        x: ArrayLike,
        params: ArrayLike | None = None,
        *,
        output: int | None = 0,
        count: ArrayLike | None = None,
        max_level: ArrayLike | None = None,
    ) -> tuple[Array, Array, Array]:
        """Evaluates the field, which has D inputs and O outputs, together with its gradient and Hessian in `x`.

        One output takes a single pass over D rows for each point, and so does training on it. A grid needs
        `interpolation="Cubic"`, and a network a smooth activation, for the Hessian to be continuous.

        Args:
            x: The points, of shape (..., D), as a list or an array of any library, dtype and device.
            params: Parameters to use in place of the field's own, of shape (n_params,).
            output: Which output to differentiate, or None for all of them.
            count: How many of the points are in use, as an integer or an array with one, such as `samples.count`. The
                later points are skipped, and give zeros.
            max_level: Replaces the field's `max_level` for this call: a value for each point, of shape (...) or
                (..., 1), or one for all. There is no derivative in it.

        Returns:
            `(values, gradient, hessian)`, of shapes (..., O), (..., D) and (..., D, D). With `output=None` the last two
            are (..., O, D) and (..., O, D, D). The Hessian is exactly symmetric.

        Example:
            >>> field = cn.Field(2, 1, network=cn.MLP(16, 1, "Tanh"))
            >>> [result.shape for result in field.value_grad_hessian(cn.random.uniform(size=(8, 2)))]
            [(8, 1), (8, 2), (8, 2, 2)]
        """
        return queries.value_grad_hessian(ARRAYS, *self._operands(x, params, count, max_level), output=output)

    def _values(self, x: Array) -> Array:
        """The usual call, on an untraced array, where the host's time counts most."""
        raise NotImplementedError

    def _operands(
        self, x: ArrayLike, params: ArrayLike | None, count: ArrayLike | None = None, max_level: ArrayLike | None = None
    ) -> tuple[Any, ...]:
        """The request for values, and its inputs."""
        raise NotImplementedError
