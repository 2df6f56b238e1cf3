"""Selects the critic that the settings ask for. To add a critic, write its class and return it here."""

from ctrl_rl.lyapunov.config import RewardConfig
from ctrl_rl.rl.critics.advantage_rate import AdvantageRateCritic
from ctrl_rl.rl.critics.base import ActionValueCritic, CriticContext, StateValueCritic
from ctrl_rl.rl.critics.residual import ResidualQCritic, ResidualValueCritic
from ctrl_rl.rl.critics.successor import SuccessorQCritic, SuccessorValueCritic
from ctrl_rl.rl.off_policy.config import DDPGConfig


def build_state_value_critic(
    context: CriticContext, reward: RewardConfig, sample_count: int
) -> StateValueCritic:
    """Return the critic of an on-policy learner.

    Args:
        context: The policy, the network sizes and Φ.
        reward: Its `kernel` selects the successor critic.
        sample_count: Number of transitions in a rollout.
    """
    if reward.kernel:
        return SuccessorValueCritic(context, sample_count)
    return ResidualValueCritic(context, sample_count)


def build_action_value_critic(
    context: CriticContext, reward: RewardConfig, settings: DDPGConfig
) -> ActionValueCritic:
    """Return the critic of an off-policy learner.

    Args:
        context: The policy, the network sizes and Φ.
        reward: Its `kernel` selects the successor critic.
        settings: Its `advantage_rate` selects the advantage-rate critic.
    """
    if reward.kernel:
        return SuccessorQCritic(context, settings.batch)
    if settings.advantage_rate:
        return AdvantageRateCritic(context)
    return ResidualQCritic(context, head_count=2 if settings.twin_critics else 1)


def uses_target_networks(reward: RewardConfig, settings: DDPGConfig) -> bool:
    """Return whether the off-policy critic for these settings bootstraps from target networks."""
    return not (reward.kernel or settings.advantage_rate)
