"""A compiled step against the eager one, for every layout, shape, dtype and aliasing of its inputs."""

import numpy as np
import pytest
import torch
from torch import nn

from ctrl_rl import InputError
from ctrl_rl.compilation import compiled_step as compiled
from ctrl_rl.compilation.compiled_step import CompiledStep, has_compiler
from ctrl_rl.compilation.step_graph import find_mutated_inputs, trace_step

needs_compiler = pytest.mark.skipif(not has_compiler(), reason="no C++ compiler")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.arange(12.0).view(4, 3))

    def forward(self, x, y):
        self.total.add_(x.sum(0))
        return x.sum(1) - 2 * y[:, 0] + self.total.sum()


def make_layouts(device):
    """Return 4×3 tensors that differ in strides, offset and alignment."""
    values = torch.arange(96.0, device=device).sin()
    return [
        values[:12].view(3, 4).T,
        values[:12].view(4, 3),
        values[1:13].view(4, 3),
        values[4:16].view(4, 3),
        values.view(8, 12)[::2, 1::4],
        values[:3].expand(4, 3),
        values[:6].unfold(0, 3, 1),
        torch._neg_view(values[:12].view(4, 3)),
    ]


@pytest.fixture
def traced_only(monkeypatch):
    """Run the traced graph without Inductor, and record each graph."""
    graphs = []

    def record_graph(graph, examples, captured):
        graphs.append(graph)
        return lambda *inputs: graph(*inputs, *captured)

    monkeypatch.setattr(compiled, "_compile_graph", record_graph)
    return graphs


@pytest.mark.slow
@needs_compiler
@devices
def test_layout_aliasing_shape_and_dtype_do_not_change_the_result(device):
    eager = Accumulator().to(device)
    owner = Accumulator().to(device)
    step = CompiledStep(owner.forward, owner)
    layouts = make_layouts(device)
    taller = torch.arange(15, device=device).view(3, 5).T
    cases = [(x, y) for x in layouts for y in layouts]  # the first call passes one tensor twice
    cases += [(taller, taller.double()), (layouts[1], layouts[2])]
    for x, y in cases:
        torch.testing.assert_close(step(x, y), eager(x, y))
    torch.testing.assert_close(
        step(owner.total, owner.total[:, 1:2].expand(4, 3)), eager(eager.total, eager.total[:, 1:])
    )
    torch.testing.assert_close(owner.total, eager.total)
    assert step.is_compiled


def test_each_signature_is_traced_once_up_to_a_limit(traced_only):
    step = CompiledStep(lambda x: x.sum() / len(x), nn.Module())
    for size in [*range(1, 20), 1, 2]:
        assert step(torch.arange(float(size))).item() == (size - 1) / 2
    assert len(traced_only) == compiled.MAX_SIGNATURES


def test_a_captured_tensor_passed_as_the_first_input_stays_captured(traced_only):
    offset = torch.ones(2)
    step = CompiledStep(lambda x: x + offset, nn.Module())
    assert step(offset).tolist() == [2, 2]
    assert step(torch.zeros(2)).tolist() == [1, 1]
    assert step.is_compiled


def test_an_input_that_the_step_mutates_is_mutated_once(traced_only, caplog):
    x = torch.zeros(2, 3).T
    step = CompiledStep(lambda x: x[1].add_(1).sum(), nn.Module())
    assert [step(x).item() for _ in range(2)] == [2, 4]
    assert x.tolist() == [[0, 0], [2, 2], [0, 0]]
    assert "modifies an argument in place" in caplog.text


def test_a_mutated_buffer_that_is_also_captured_as_a_view_runs_eagerly(traced_only, caplog):
    owner = Accumulator()
    first_row = owner.total[0]
    step = CompiledStep(lambda x: owner.total.add_(x)[1] + first_row, owner)
    assert step(torch.ones(3)).tolist() == [5, 7, 9]
    assert "separate view" in caplog.text


@pytest.mark.parametrize(
    "read_value",
    [
        lambda x: x.item(),
        float,
        lambda x: x.tolist(),
        lambda x: float(x.numpy()),
        lambda x: float(np.asarray(x)),
    ],
)
def test_a_value_read_in_python_is_never_frozen(read_value, traced_only, caplog):
    step = CompiledStep(lambda x: x * read_value(x), nn.Module())
    assert [step(torch.tensor(value)).item() for value in (2.0, 3.0)] == [4, 9]
    assert caplog.text.count("runs uncompiled") == 1


def test_an_error_in_the_step_is_raised_and_leaves_the_owner_unchanged(traced_only, caplog):
    owner = Accumulator()
    with pytest.raises(IndexError):
        CompiledStep(owner.forward, owner)(torch.ones(4, 3), torch.ones(4))
    assert torch.equal(owner.total, Accumulator().total)
    assert "uncompiled" not in caplog.text


def test_an_argument_that_is_not_a_tensor_is_refused():
    with pytest.raises(InputError, match="must be tensors"):
        CompiledStep(torch.add, nn.Module())(torch.ones(1), 2.0)


def test_writes_are_traced_back_through_views():
    def step(read, chunked, indexed, target, listed):
        chunked.T.chunk(2)[1].mul_(read[0, 0])
        indexed[torch.tensor([0])] = read.clone().add_(1)[0]
        torch.add(read, 1, out=target)
        torch._foreach_add_([listed], [read])

    graph, _ = trace_step(step, [torch.ones(2, 2) for _ in range(5)])
    assert find_mutated_inputs(graph.graph) == {1, 2, 3, 4}
