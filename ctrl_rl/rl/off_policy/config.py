"""The settings of the off-policy algorithms."""

from typing import Annotated, Literal

from pydantic import Field

from ctrl_rl.config.fields import Count, Fraction, Positive, Section, Weight, Whole


class DDPGConfig(Section):
    """The group `ddpg`: exploration, replay and updates of DDPG, with TD3's modifications as switches."""

    batch: Count = 256
    """Number of transitions in one gradient step."""
    updates_per_step: Positive = 1.0
    """Number of critic updates per env step. A value below 1 updates less often than every step."""
    learning_rate: Positive = 1e-3
    """Adam learning rate of the actor."""
    critic_learning_rate: Positive = 1e-3
    """Adam learning rate of the critic."""
    warmup_steps: Whole = 2000
    """Number of env steps, summed over envs, before the first update."""
    warmup_noise_scale: Weight = 0.7
    """Standard deviation of the exploration noise during warmup, as a fraction of half the action range."""
    critic_warmup: Whole = 200
    """Number of critic updates before the first actor update."""
    return_steps: Annotated[Count, Field(le=32)] = 1
    """Number of rewards in the n-step TD target, from 1 to 32. Larger values propagate terminal rewards in
    fewer updates, and add off-policy bias."""
    favour_recent: bool = False
    """Sample transitions with a probability that decreases linearly with their age, instead of uniformly."""
    replay_size: Count = 1_000_000
    """Capacity of the replay buffer, in transitions."""
    polyak: Fraction = 0.01
    """Polyak coefficient: the fraction by which target networks approach the online networks per critic
    update."""
    noise: Literal["gaussian", "ou"] = "gaussian"
    """Exploration noise: gaussian is independent at each step, and ou is an Ornstein-Uhlenbeck process."""
    noise_scale: Weight = 0.15
    """Standard deviation of the exploration noise after warmup, as a fraction of half the action range."""
    ou_steps: Positive = 7.0
    """Correlation time of the Ornstein-Uhlenbeck noise, in env steps."""
    advantage_rate: bool = False
    """Learn V and the advantage rate (Q − V)/dt separately, for high control rates. This uses one critic,
    one-step targets and no target networks."""
    twin_critics: bool = True
    """Train two critics and bootstrap from the smaller of their values (clipped double Q-learning)."""
    target_smoothing: bool = True
    """Add clipped Gaussian noise to the action in the TD target (target policy smoothing)."""
    delayed_actor: bool = True
    """Update the actor and the target networks on every second critic update only."""
    layer_norm: bool = True
    """Apply layer normalization in the hidden layers."""
    residual_penalty: Weight = 1e-3
    """Coefficient of the mean squared output of the actor's network in the actor's loss."""
