"""Functions of the state as straight-line programs over real numbers, and their derivatives."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_TERMS = 1024
"""In one sum. The allowance for rounding depends on it."""
MAX_EXPANDED_POWER = 2**20
"""Integer powers up to this are expanded into products, which are also defined at zero."""
DERIVATIVE_STEP = 1.0
"""The `number` of a step that is a RELU's derivative. At zero it may be 0 or 1, whatever other steps are."""
AMBIGUOUS_STEP = 2.0
"""The `number` of a step whose value at zero is anywhere in [0, 1]. Its cases are never enumerated."""


class Op(IntEnum):
    """Certificates store these numbers."""

    INPUT = 0
    CONSTANT = 1
    SUM = 2
    PRODUCT = 3
    POWER = 4
    EXP = 5
    LOG = 6
    SIN = 7
    COS = 8
    TANH = 9
    ATAN = 10
    ERF = 11
    RELU = 12
    STEP = 13
    FLOOR = 14
    SELECT = 15


class Sign(IntEnum):
    """What a node's structure shows about its values, wherever it is defined."""

    UNKNOWN = 0
    NONNEGATIVE = 1
    POSITIVE = 2


class Node(NamedTuple):
    """One operation on a tape.

    Attributes:
        op: The operation.
        arguments: The indices of its operands.
        weights: One for each argument. Only a sum reads them.
        number: A constant's value, a power's exponent, or a step's kind. A step of kind 0 is exactly x > 0.
    """

    op: Op
    arguments: tuple[int, ...] = ()
    weights: tuple[float, ...] = ()
    number: float = 0.0


class Program(NamedTuple):
    """Nodes as arrays, in topological order with the inputs first.

    Attributes:
        ops: Each node's `Op`, shape (node_count,).
        starts: Node i has the arguments and weights from starts[i] up to starts[i + 1].
        arguments: The operands of all nodes, concatenated.
        weights: One for each argument.
        numbers: Each node's `number`, shape (node_count,).
        outputs: The indices of the results.
    """

    ops: NDArray[np.int64]
    starts: NDArray[np.int64]
    arguments: NDArray[np.int64]
    weights: NDArray[np.float64]
    numbers: NDArray[np.float64]
    outputs: NDArray[np.int64]


def _merge_weights(weights: list[float]) -> list[float]:
    """Return the sum of `weights` as one weight if float64 represents it exactly, else `weights`."""
    if len(weights) == 1 or not math.isfinite(sum(map(abs, weights))):
        return weights
    total = math.fsum(weights)
    return weights if math.fsum([*weights, -total]) else [total]


class Tape:
    """Builds a program. A node is referred to by its index, and equal nodes are created once.

    Simplifications keep a node's value to within the rounding of one weight, and never enlarge its domain:
    0·log(x) stays undefined for x < 0, as it is in torch.

    Args:
        size: The number of inputs, which are the first nodes.
    """

    def __init__(self, size: int) -> None:
        self.nodes = [Node(Op.INPUT)] * size
        self.inputs = list(range(size))
        self._known: dict[Node, int] = {}
        self._signs = [Sign.UNKNOWN] * size
        self._may_be_undefined = [False] * size
        self.zero = self.constant(0.0)
        self.one = self.constant(1.0)

    def replay(self, program: Program, inputs: Sequence[int]) -> list[int]:
        """Return the program's outputs as nodes of this tape, with the nodes `inputs` as its inputs."""
        indices = list(inputs)
        for row in range(len(indices), len(program.ops)):
            op = Op(program.ops[row])
            span = slice(*program.starts[row : row + 2])
            arguments = tuple(indices[argument] for argument in program.arguments[span])
            weights = tuple(program.weights[span].tolist())
            if op in (Op.SUM, Op.PRODUCT):  # in canonical order, so that programs share their common nodes
                arguments, weights = zip(*sorted(zip(arguments, weights, strict=True)), strict=True)
            indices.append(self._add(Node(op, arguments, weights, float(program.numbers[row]))))
        return [indices[output] for output in program.outputs]

    def pack(self, outputs: Sequence[int]) -> Program:
        """Return the program of `outputs`, without the nodes that they do not depend on."""
        kept = self.find_dependencies([*self.inputs, *outputs])
        new_indices = {index: new_index for new_index, index in enumerate(kept)}
        nodes = [self.nodes[index] for index in kept]
        return Program(
            np.array([node.op for node in nodes], np.int64),
            np.cumsum([0, *(len(node.arguments) for node in nodes)], dtype=np.int64),
            np.array([new_indices[index] for node in nodes for index in node.arguments], np.int64),
            np.array([weight for node in nodes for weight in node.weights], np.float64),
            np.array([node.number for node in nodes], np.float64),
            np.array([new_indices[index] for index in outputs], np.int64),
        )

    def find_dependencies(self, outputs: Iterable[int]) -> list[int]:
        """Return the outputs and all nodes that they depend on, in topological order."""
        needed = set(outputs)
        for index in range(max(needed, default=-1), -1, -1):
            if index in needed:
                needed.update(self.nodes[index].arguments)
        return sorted(needed)

    def constant(self, value: float) -> int:
        """Return the node of the number `value`."""
        return self._add(Node(Op.CONSTANT, number=float(value)))

    def value_of(self, index: int) -> float | None:
        """Return the value of the node `index` if it is a constant, else None."""
        return self.nodes[index].number if self.nodes[index].op == Op.CONSTANT else None

    def sum(self, terms: Iterable[tuple[float, int]], offset: float = 0.0) -> int:
        """Return the node of `offset` + Σ weight·node, over the pairs in `terms`."""
        grouped = defaultdict[int, list[float]](list)
        for weight, index in (*terms, (offset, self.one)):
            grouped[index].append(weight)
        grouped.pop(self.zero, None)
        merged = [
            (weight, index)
            for index in sorted(grouped)
            for weight in _merge_weights(grouped[index])
            if weight or self._may_be_undefined[index]
        ]
        while len(merged) > MAX_TERMS:
            merged = [(1.0, self.sum(merged[:MAX_TERMS])), *merged[MAX_TERMS:]]
        if not merged:
            return self.zero
        weights, indices = zip(*merged, strict=True)
        if indices == (self.one,):
            return self.constant(weights[0])
        return int(indices[0]) if weights == (1,) else self._add(Node(Op.SUM, indices, weights))

    def scale(self, weight: float, index: int, offset: float = 0.0) -> int:
        """Return the node of `weight`·`index` + `offset`."""
        return self.sum([(weight, index)], offset)

    def add(self, a: int, b: int, weight: float = 1.0) -> int:
        """Return the node of a + weight·b."""
        return self.sum([(1.0, a), (weight, b)])

    def multiply(self, a: int, b: int) -> int:
        """Return the node of a·b."""
        return self.dot([a], [b])

    def dot(self, left: Iterable[int], right: Iterable[int]) -> int:
        """Return the node of the inner product of `left` and `right`."""
        return self.sum(self._make_product_term(a, b) for a, b in zip(left, right, strict=True))

    def divide(self, a: int, b: int) -> int:
        """Return the node of a / b."""
        divisor = self.value_of(b)
        if divisor and math.isfinite(divisor) and math.isfinite(1 / divisor):
            return self.scale(1 / divisor, a)
        return self.multiply(a, self.power(b, -1))

    def power(self, base: int, exponent: float) -> int:
        """Return the node of `base` to the constant `exponent`."""
        if not math.isfinite(exponent):
            return self.constant(math.nan)
        node = self.nodes[base]
        if node.op == Op.POWER and node.number == 0.5 and exponent % 2 == 0 and self._signs[base]:
            return self.power(node.arguments[0], exponent / 2)  # a squared norm is smooth at zero
        if exponent in (0, 1):
            return base if exponent else self.one
        if 1 < exponent <= MAX_EXPANDED_POWER and exponent % 1 == 0:
            half = self.power(base, exponent // 2)
            return self.multiply(self.multiply(half, half), self.power(base, exponent % 2))
        return self._add(Node(Op.POWER, (base,), (1.0,), float(exponent)))

    def apply(self, op: Op, index: int) -> int:
        """Return the node of the unary `op` applied to the node `index`."""
        if op == Op.STEP and index == self.zero:
            return self.zero
        return self._add(Node(op, (index,), (1.0,)))

    def maximum(self, a: int, b: int, sign: float = 1.0) -> int:
        """Return the node of the maximum of a and b, or with a `sign` of −1 their minimum."""
        if self.value_of(a) is not None:
            a, b = b, a  # where the constant is the result, the other's remainder then cancels
        if self.value_of(b) == -sign * math.inf:
            return a
        return self.add(b, self.apply(Op.RELU, self.sum([(sign, a), (-sign, b)])), sign)

    def exceeds(self, a: int, b: int) -> int:
        """Return the node that is 1 where a > b, and 0 elsewhere."""
        return self.apply(Op.STEP, self.add(a, b, -1))

    def select(self, condition: int, a: int, b: int) -> int:
        """Return the node that is a where `condition` is 1, and b where it is 0."""
        if (known := self.value_of(condition)) is not None:
            return a if known else b
        return a if a == b else self._add(Node(Op.SELECT, (condition, a, b), (1.0, 1.0, 1.0)))

    def gradient(self, output: int) -> list[int]:
        """Return the nodes of the derivatives of `output` by the inputs, in reverse mode.

        At a nondifferentiable point, their bounds enclose Clarke's generalized gradient.
        """
        terms = defaultdict[int, list[tuple[float, int]]](list, {output: [(1.0, self.one)]})
        for index in reversed(self.find_dependencies([output])):
            node = self.nodes[index]
            if not node.arguments or (adjoint := self.sum(terms.pop(index, ()))) == self.zero:
                continue
            if node.op == Op.SELECT:
                condition, a, b = node.arguments
                terms[a].append((1.0, self.select(condition, adjoint, self.zero)))
                terms[b].append((1.0, self.select(condition, self.zero, adjoint)))
                continue
            for position, (weight, argument) in enumerate(zip(node.weights, node.arguments, strict=True)):
                if node.op != Op.SUM:
                    if (derivative := self._differentiate(index, position)) != self.zero:
                        terms[argument].append(self._make_product_term(adjoint, derivative))
                elif weight:
                    terms[argument].append((weight, adjoint))
        return [self.sum(terms[index]) for index in self.inputs]

    def switches(self, outputs: Iterable[int]) -> int:
        """Return a node whose bounds are less than 1 apart only on a box where none of `outputs` can jump."""
        indices = self.find_dependencies(outputs)
        return self.sum((1.0, index) for index in indices if self.nodes[index].op in (Op.STEP, Op.FLOOR))

    def _differentiate(self, index: int, position: int) -> int:
        node = self.nodes[index]
        x = node.arguments[0]
        match node.op:
            case Op.PRODUCT:
                return node.arguments[1 - position]
            case Op.POWER:
                return self.scale(node.number, self.divide(index, x))
            case Op.EXP:
                return index
            case Op.LOG:
                return self.power(x, -1)
            case Op.SIN:
                return self.apply(Op.COS, x)
            case Op.COS:
                return self.scale(-1, self.apply(Op.SIN, x))
            case Op.TANH:
                return self.scale(-1, self.power(index, 2), 1)
            case Op.ATAN:
                return self.power(self.scale(1, self.power(x, 2), 1), -1)
            case Op.ERF:
                return self.scale(
                    2 / math.sqrt(math.pi), self.apply(Op.EXP, self.scale(-1, self.power(x, 2)))
                )
            case Op.RELU:
                return self._add(Node(Op.STEP, (x,), (1.0,), DERIVATIVE_STEP))
        return self.zero

    def _make_product_term(self, a: int, b: int) -> tuple[float, int]:
        if self.zero in (a, b):
            return 0.0, b if a == self.zero else a
        for factor, other in ((a, b), (b, a)):
            if (value := self.value_of(factor)) is not None:
                return value, other
        return 1.0, self._add(Node(Op.PRODUCT, (min(a, b), max(a, b)), (1.0, 1.0)))

    def _infer_sign(self, node: Node) -> Sign:
        signs = [self._signs[index] for index in node.arguments]
        match node.op:
            case Op.CONSTANT if node.number >= 0:
                return Sign.POSITIVE if node.number else Sign.NONNEGATIVE
            case Op.SUM if all(signs) and all(weight > 0 for weight in node.weights):
                return max(signs)
            case Op.PRODUCT if node.arguments[0] == node.arguments[1]:
                return max(signs[0], Sign.NONNEGATIVE)
            case Op.PRODUCT | Op.POWER:
                return min(signs)
            case Op.EXP:
                return Sign.POSITIVE
            case Op.RELU:
                return Sign.NONNEGATIVE
        return Sign.UNKNOWN

    def _has_restricted_domain(self, node: Node) -> bool:
        if node.op in (Op.LOG, Op.POWER):
            required = Sign.NONNEGATIVE if node.number > 0 else Sign.POSITIVE
            if self._signs[node.arguments[0]] < required:
                return True
        is_finite = all(map(math.isfinite, (node.number, *node.weights)))
        return not is_finite or any(self._may_be_undefined[index] for index in node.arguments)

    def _add(self, node: Node) -> int:
        index = self._known.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
            self._signs.append(self._infer_sign(node))
            self._may_be_undefined.append(self._has_restricted_domain(node))
        return index
