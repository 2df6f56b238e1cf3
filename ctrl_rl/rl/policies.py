"""Deterministic policies: the base action alone, and with a learned residual action."""

import torch
from torch import Tensor, nn

from ctrl_rl.checkpoint_keys import migrate_format1_keys
from ctrl_rl.deploy.interface import Interface
from ctrl_rl.lyapunov.prior import Prior
from ctrl_rl.nn.networks import DropColumns, MLPSpec
from ctrl_rl.nn.normalization import ActionBounds
from ctrl_rl.rl.encoder import EncodedObservation, Encoder

OUTPUT_GAIN = 0.01
MAX_SQUASHED_BASE_ACTION = 0.99
"""In unit actions. It keeps atanh of the base action finite."""


class GreedyPolicy(nn.Module):
    """The Φ-greedy action, clipped to the action bounds.

    Args:
        base: The source of the action.
        interface: Gives the action bounds.
    """

    def __init__(self, base: Prior, interface: Interface) -> None:
        super().__init__()
        self.base = base
        self.bounds = ActionBounds(interface.action_low, interface.action_high)
        migrate_format1_keys(self, {"box": "bounds"})

    def forward(self, observation: Tensor) -> Tensor:
        """Map observations of shape (..., observation_size) to actions of shape (..., action_size)."""
        return self.bounds.clip(self.base(observation).action)


class ResidualPolicy(nn.Module):
    """The base action, if the encoder has one, plus a learned residual action that is initially near zero.

    Args:
        encoder: Computes the features and the base action.
        interface: Gives the action bounds, and the privileged entries, which the network does not see.
        mlp: The hidden layers of the network `residual`.
        squash: Whether the action is bounded by tanh, whose gradient does not vanish, and not by clipping.
    """

    def __init__(self, encoder: Encoder, interface: Interface, mlp: MLPSpec, squash: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self.bounds = ActionBounds(interface.action_low, interface.action_high)
        self.squash = squash
        input_size = encoder.feature_count - interface.privileged_size
        self.residual = mlp.build_network(input_size, interface.action_size, OUTPUT_GAIN)
        if interface.privileged_size:
            stop = interface.observation_size - interface.command_size - interface.state_size
            self.residual.insert(0, DropColumns(stop - interface.privileged_size, stop))
        migrate_format1_keys(self, {"box": "bounds"})

    def forward(self, observation: Tensor) -> Tensor:
        """Map observations of shape (..., observation_size) to actions of shape (..., action_size)."""
        return self.compute_action(self.encoder(observation))

    def compute_action(self, encoded: EncodedObservation) -> Tensor:
        """Return the action at `encoded`, in the task's units."""
        return self.apply_residual(encoded, self.residual(encoded.features))

    def apply_residual(self, encoded: EncodedObservation, residual_action: Tensor) -> Tensor:
        """Return the bounded action, in the task's units, for a `residual_action` in unit actions."""
        return self.bounds.from_unit(self.compute_unit_action(encoded, residual_action))

    def compute_unit_action(self, encoded: EncodedObservation, residual_action: Tensor) -> Tensor:
        """Return the unit action for `residual_action`, before clipping.

        The residual gate vanishes at the goal, which therefore stays a stable equilibrium.
        """
        if encoded.prior_output is None:
            return residual_action.tanh() if self.squash else residual_action
        base_action = self.bounds.to_unit(encoded.prior_output.action)
        gated_residual = encoded.prior_output.residual_gate * residual_action
        # A saturated base action is clipped first, or the residual could not desaturate it.
        if self.squash:
            base_action = base_action.clamp(-MAX_SQUASHED_BASE_ACTION, MAX_SQUASHED_BASE_ACTION)
            return (base_action.atanh() + gated_residual).tanh()
        return base_action.clamp(-1, 1) + gated_residual

    def compute_action_features(self, encoded: EncodedObservation, action: Tensor) -> Tensor:
        """Return Q's input for `action` in the task's units, shape (..., feature_count + action_size)."""
        unit_action = self.bounds.to_unit(action)
        if encoded.prior_output is not None:
            # The base action is large in states of low value, so a critic would attribute that value to it.
            unit_action = unit_action - self.bounds.to_unit(encoded.prior_output.action).clamp(-1, 1)
        return torch.cat([encoded.features, unit_action], -1)
