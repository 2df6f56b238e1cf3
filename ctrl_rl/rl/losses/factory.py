"""Selects the auxiliary losses that the settings ask for. To add one, write its class and return it here."""

from torch import nn

from ctrl_rl.rl.algorithm import Problem
from ctrl_rl.rl.losses.hjb_gradient import HJBGradientLoss
from ctrl_rl.rl.losses.hjb_residual import HJBResidualLoss, TDResidualLoss


def build_auxiliary_losses(problem: Problem, batch_size: int) -> nn.ModuleDict:
    """Return each AuxiliaryLoss that is switched on, by the prefix of its column in metrics.csv.

    Args:
        problem: The task and the settings.
        batch_size: Number of samples in the critic's minibatch.
    """
    config = problem.config
    losses = nn.ModuleDict()
    if not config.uses_hjb:
        return losses
    if config.hjb.form == "slope":
        losses["hjb"] = HJBGradientLoss(problem.task, config.hjb, config.gamma, batch_size)
    else:
        loss_class = TDResidualLoss if config.hjb.form == "td" else HJBResidualLoss
        is_task_reward = problem.reward is None
        losses["hjb"] = loss_class(problem.task, config.hjb, config.gamma, batch_size, is_task_reward)
    return losses
