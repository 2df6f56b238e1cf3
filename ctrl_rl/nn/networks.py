"""Multilayer perceptrons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

ACTIVATIONS = {"tanh": nn.Tanh, "silu": nn.SiLU, "relu": nn.ReLU}
HIDDEN_GAIN = math.sqrt(2)
FLOATS_PER_WEIGHT = 7
"""In training: the weight, its gradient, two moments and working copies."""
FLOATS_PER_ACTIVATION = 3


@dataclass(frozen=True)
class MLPSpec:
    """The hidden layers of a multilayer perceptron.

    Args:
        hidden_sizes: Width of each hidden layer.
        activation: A key of ACTIVATIONS.
        layer_norm: Whether each hidden layer is normalized before its activation.
    """

    hidden_sizes: Sequence[int]
    activation: str
    layer_norm: bool = False

    def build_network(self, input_size: int, output_size: int, output_gain: float) -> nn.Sequential:
        """Return a network with orthogonal weights and zero biases.

        Args:
            input_size: Number of inputs.
            output_size: Number of outputs.
            output_gain: Gain of the last layer's initial weights. A small one gives outputs near zero.
        """
        sizes = [input_size, *self.hidden_sizes]
        layers: list[nn.Module] = []
        for fan_in, fan_out in pairwise(sizes):
            layers.append(_build_linear(fan_in, fan_out, HIDDEN_GAIN))
            if self.layer_norm:
                layers.append(nn.LayerNorm(fan_out))
            layers.append(ACTIVATIONS[self.activation]())
        return nn.Sequential(*layers, _build_linear(sizes[-1], output_size, output_gain))

    def estimate_parameter_floats(self, input_size: int) -> int:
        """Return about how many floats the weights of a network of `input_size` inputs take in training."""
        sizes = [input_size, *self.hidden_sizes, 1]
        return FLOATS_PER_WEIGHT * sum(fan_in * fan_out for fan_in, fan_out in pairwise(sizes))

    def estimate_activation_floats(self, input_size: int) -> int:
        """Return about how many floats one sample with `input_size` inputs takes in a gradient step."""
        return FLOATS_PER_ACTIVATION * (input_size + sum(self.hidden_sizes))


class DropColumns(nn.Module):
    """Removes the entries from `start` up to `stop` of the last axis.

    Args:
        start: The first index to remove.
        stop: The first index after those.
    """

    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self.start = start
        self.stop = stop

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the other entries of `inputs`."""
        return torch.cat([inputs[..., : self.start], inputs[..., self.stop :]], -1)


def _build_linear(input_size: int, output_size: int, gain: float) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
