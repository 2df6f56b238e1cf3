"""The settings of the on-policy algorithms."""

from ctrl_rl.config.fields import Count, Positive, Section, UnitInterval, Weight, Whole


class PPOConfig(Section):
    """The group `ppo`: rollout collection and updates of PPO, TRPO, NPG, A2C and REINFORCE."""

    horizon: Count = 32
    """Number of steps that each env takes between updates. A rollout has horizon × envs transitions."""
    minibatch: Count = 256
    """Number of transitions in one gradient step."""
    epochs: Count = 10
    """Number of passes over each rollout. Only PPO applies them to the actor as well as the critic."""
    learning_rate: Positive = 5e-4
    """Initial Adam learning rate of the actor. It decays linearly to zero over the run."""
    critic_learning_rate: Positive = 1e-3
    """Initial Adam learning rate of the critic. It decays linearly to zero over the run."""
    clip: Positive = 0.2
    """PPO's clipping parameter ε: the objective clips the probability ratio to [1 − ε, 1 + ε]."""
    gae_lambda: UnitInterval = 0.95
    """λ of generalized advantage estimation, from 0 (one-step TD errors) to 1 (Monte Carlo returns)."""
    critic_warmup: Whole = 8
    """Number of additional rounds that fit the critic to the first rollout before the first actor update."""
    noise_scale: Positive = 0.6
    """Initial standard deviation of the Gaussian policy, as a fraction of half the action range."""


class TrustRegionConfig(Section):
    """The group `trust_region`: the natural-gradient step of NPG and TRPO."""

    max_kl: Positive = 0.03
    """Initial limit on the mean KL divergence of one policy update, in nats. It decays linearly to zero."""
    damping: Weight = 0.1
    """Constant added to the diagonal of the Fisher information matrix."""
    iterations: Count = 15
    """Number of conjugate-gradient iterations that solve for the natural gradient."""
