"""Reductions and linear algebra on arrays of tape nodes."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from ctrl_rl.compilation.tracing.formulas import ELEMENTWISE
from ctrl_rl.compilation.tracing.shadow_memory import Nodes, Unsupported
from ctrl_rl.compilation.tracing.tape import Tape

Dims = int | Sequence[int] | None


def _reduce(fold: Callable[[list[int]], int], x: Nodes, dim: Dims) -> Nodes:
    """Fold each row along `dim`, which is every axis if None or empty. Reduced axes remain, with size 1."""
    x = np.atleast_1d(x)
    axes = tuple(range(x.ndim)) if dim in (None, []) else tuple(np.atleast_1d(np.array(dim)) % x.ndim)
    rows = np.moveaxis(x, axes, range(-len(axes), 0))
    shape = rows.shape[: x.ndim - len(axes)]
    rows = rows.reshape(math.prod(shape), math.prod(rows.shape[len(shape) :]))
    return np.expand_dims(np.array([fold(row) for row in rows.tolist()], np.int64).reshape(shape), axes)


class ArrayRules:
    """The method `trace_NAME` traces the operator NAME.

    Its parameters after the first have the names in the operator's schema. The caller reshapes each result,
    which implements `keepdim`. A result of None has no formula.
    """

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._comparisons: dict[int, list[int]] = {}
        """For the node of an argmin or argmax: whether each entry is strictly better than all before it."""

    def apply(self, name: str, *operands: Any) -> Nodes:
        """Apply the elementwise formula `name` to arrays of nodes, with broadcasting."""
        formula = np.frompyfunc(partial(ELEMENTWISE[name], self.tape), len(operands), 1)
        return np.array(formula(*operands), np.int64)

    def trace_sum(self, x: Nodes, dim: Dims = None) -> Nodes:
        """Return the sum of `x` along `dim`."""
        return _reduce(lambda row: self.tape.sum((1.0, node) for node in row), x, dim)

    def trace_mean(self, x: Nodes, dim: Dims = None) -> Nodes:
        """Return the mean of `x` along `dim`."""
        total = self.trace_sum(x, dim)
        return self.apply("div", total, self.tape.constant(x.size // max(1, total.size)))

    def trace_prod(self, x: Nodes, dim: Dims = None) -> Nodes:
        """Return the product of `x` along `dim`."""
        return _reduce(lambda row: reduce(self.tape.multiply, row, self.tape.one), x, dim)

    def trace_any(self, x: Nodes, dim: Dims = None) -> Nodes:
        """Return the logical or of the boolean `x` along `dim`. An empty `dim` reduces nothing."""
        logical_or = partial(ELEMENTWISE["logical_or"], self.tape)
        return x if dim == [] else _reduce(lambda row: reduce(logical_or, row, self.tape.zero), x, dim)

    def trace_all(self, x: Nodes, dim: Dims = None) -> Nodes:
        """Return the logical and of the boolean `x` along `dim`. An empty `dim` reduces nothing."""
        return x if dim == [] else self.trace_prod(x, dim)

    def trace_linalg_vector_norm(self, x: Nodes, ord: float, dim: Dims) -> Nodes:
        """Return the norm of order `ord` of `x` along `dim`."""
        if ord == 0:
            return self.trace_sum(self.apply("ne", x, self.tape.zero), dim)
        magnitudes = x if ord == 2 else self.apply("abs", x)
        if math.isinf(ord):
            return self._trace_extremum(magnitudes, dim, math.copysign(1, ord))
        powers = self.apply("pow", magnitudes, self.tape.constant(ord))
        return self.apply("pow", self.trace_sum(powers, dim), self.tape.constant(1 / ord))

    def trace_amax(self, x: Nodes, dim: Dims) -> Nodes:
        """Return the maximum of `x` along `dim`."""
        return self._trace_extremum(x, dim, 1.0)

    def trace_amin(self, x: Nodes, dim: Dims) -> Nodes:
        """Return the minimum of `x` along `dim`."""
        return self._trace_extremum(x, dim, -1.0)

    def trace_argmax(self, x: Nodes, dim: Dims) -> Nodes:
        """Return the index of the first maximum of `x` along `dim`."""
        return _reduce(partial(self._find_extremum_index, sign=1.0), x, dim)

    def trace_argmin(self, x: Nodes, dim: Dims) -> Nodes:
        """Return the index of the first minimum of `x` along `dim`."""
        return _reduce(partial(self._find_extremum_index, sign=-1.0), x, dim)

    def trace_max(self, x: Nodes, dim: Dims = None) -> Nodes | tuple[Nodes, Nodes]:
        """Return the maximum of `x` along `dim` with its index, or without `dim` the overall maximum."""
        values = self.trace_amax(x, dim)
        return values if dim is None else (values, self.trace_argmax(x, dim))

    def trace_min(self, x: Nodes, dim: Dims = None) -> Nodes | tuple[Nodes, Nodes]:
        """Return the minimum of `x` along `dim` with its index, or without `dim` the overall minimum."""
        values = self.trace_amin(x, dim)
        return values if dim is None else (values, self.trace_argmin(x, dim))

    def trace_embedding(
        self, weight: Nodes, indices: Nodes, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
    ) -> Nodes:
        """Return the rows `indices` of `weight`. The other arguments affect only the gradient by `weight`."""
        rows = []
        for index in indices.ravel().tolist():
            comparisons = self._comparisons.get(index)
            if (known := self.tape.value_of(index)) is not None:
                rows.append(weight[int(known)].tolist())
            elif comparisons is None or len(comparisons) >= len(weight):
                raise Unsupported("it looks up a table by something other than an argmin or argmax")
            else:
                rows.append([self._select_last(comparisons, column) for column in weight.T.tolist()])
        return np.array(rows, np.int64)

    def trace_mm(self, left: Nodes, mat2: Nodes) -> Nodes:
        """Return the matrix product of `left` and `mat2`, over any batch axes."""

        def multiply_matrices(rows: Nodes, right: Nodes) -> Nodes:
            columns = right.T.tolist()
            products = [self.tape.dot(row, column) for row in rows.tolist() for column in columns]
            return np.array(products, np.int64).reshape(len(rows), len(columns))

        batched = np.vectorize(multiply_matrices, [np.int64], signature="(i,j),(j,k)->(i,k)")
        return np.asarray(batched(left, mat2))

    trace_bmm = trace_mm

    def trace_mv(self, left: Nodes, vec: Nodes) -> Nodes:
        """Return the product of the matrix `left` and the vector `vec`."""
        return self.trace_mm(left, vec[:, None])

    def trace_dot(self, left: Nodes, tensor: Nodes) -> Nodes:
        """Return the inner product of the vectors `left` and `tensor`."""
        return self.trace_mv(left[None], tensor)

    def trace_addmm(self, bias: Nodes, mat1: Nodes, mat2: Nodes, beta: float, alpha: float) -> Nodes:
        """Return beta·bias + alpha·mat1·mat2. As in torch, `bias` is not read if `beta` is 0."""
        product = self.apply("mul", self.trace_mm(mat1, mat2), self.tape.constant(alpha))
        return self.apply("add", product, bias, self.tape.constant(beta)) if beta else product

    def trace_native_layer_norm(
        self, x: Nodes, normalized_shape: list[int], weight: Nodes | None, bias: Nodes | None, eps: float
    ) -> tuple[Nodes, Nodes, Nodes]:
        """Return the layer normalization of `x`, its mean, and its inverse standard deviation."""
        one = self.tape.one
        axes = list(range(-len(normalized_shape), 0))
        mean = self.trace_mean(x, axes)
        centered = self.apply("sub", x, mean, one)
        variance = self.trace_mean(self.apply("mul", centered, centered), axes)
        inverse_deviation = self.apply("rsqrt", self.apply("add", variance, self.tape.constant(eps), one))
        output = self.apply("mul", centered, inverse_deviation)
        output = output if weight is None else self.apply("mul", output, weight)
        return output if bias is None else self.apply("add", output, bias, one), mean, inverse_deviation

    def trace__linalg_solve_ex(self, matrix: Nodes, B: Nodes) -> tuple[Nodes, None, None, None]:
        """Return the solution X of matrix·X = B. The factorization and the status have no formula."""
        is_vector = B.ndim == 1 or B.shape == matrix.shape[:-1]
        return self._solve(matrix, B[..., None] if is_vector else B), None, None, None

    def trace_linalg_inv_ex(self, matrix: Nodes) -> tuple[Nodes, None]:
        """Return the inverse of `matrix`. The status has no formula."""
        identity = np.where(np.eye(matrix.shape[-1], dtype=bool), self.tape.one, self.tape.zero)
        return self._solve(matrix, identity), None

    def _solve(self, matrices: Nodes, right_sides: Nodes) -> Nodes:
        """Without pivoting, which suits a mass matrix. Where a pivot may be zero, there are no bounds."""
        tape = self.tape

        def eliminate(matrix: Nodes, right_side: Nodes) -> Nodes:
            table = np.hstack([matrix, right_side]).tolist()
            for index in range(len(table)):
                pivot = [tape.divide(entry, table[index][index]) for entry in table[index]]
                table = [
                    [tape.add(a, tape.multiply(row[index], b), -1) for a, b in zip(row, pivot, strict=True)]
                    for row in table
                ]
                table[index] = pivot
            return np.array(table)[:, len(table) :]

        batched = np.vectorize(eliminate, [np.int64], signature="(i,i),(i,k)->(i,k)")
        return np.asarray(batched(matrices, right_sides))

    def _trace_extremum(self, x: Nodes, dim: Dims, sign: float) -> Nodes:
        return _reduce(partial(reduce, partial(self.tape.maximum, sign=sign)), x, dim)

    def _find_extremum_index(self, row: list[int], sign: float) -> int:
        """Of the first among equal entries, as in torch."""
        tape = self.tape
        best = row[0]
        comparisons = []
        for node in row[1:]:
            comparisons.append(tape.exceeds(node, best) if sign > 0 else tape.exceeds(best, node))
            best = tape.maximum(best, node, sign)
        index = self._select_last(comparisons, [tape.constant(each) for each in range(len(row))])
        self._comparisons[index] = comparisons
        return index

    def _select_last(self, conditions: list[int], options: list[int]) -> int:
        """Return options[i + 1] for the last i at which conditions[i] holds, or options[0]."""
        selected = options[0]
        for condition, option in zip(conditions, options[1:], strict=False):
            selected = self.tape.select(condition, option, selected)
        return selected
