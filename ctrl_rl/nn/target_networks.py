"""Target networks: frozen copies that track an online network by Polyak averaging."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn


def make_target_network[Network: nn.Module](online: Network, common: Iterable[nn.Module] = ()) -> Network:
    """Return a copy of `online` that requires no gradient.

    Args:
        online: The network to copy.
        common: Its submodules without trainable parameters that are referenced, not copied.
    """
    return copy.deepcopy(online, {id(module): module for module in common}).requires_grad_(False)


@torch.no_grad()
def update_target_network(target: nn.Module, online: nn.Module, rate: Tensor) -> None:
    """Move each parameter of `target` by the fraction `rate` toward that of `online`."""
    for target_parameter, online_parameter in zip(target.parameters(), online.parameters(), strict=True):
        target_parameter.add_(rate * (online_parameter - target_parameter))
