"""The settings of the Lyapunov function Φ, of its greedy action, and of the rewards derived from it."""

from typing import Annotated

from ctrl_rl.config.fields import Many, Positive, Section, Weight


class LyapunovConfig(Section):
    """The group `lyapunov`: where the learner uses Φ."""

    critic: bool | None = None
    """Include Φ as a term of the critic, which then learns a residual. If unset, it follows `method`, except
    that DDPG on Hopper disables it unless `phi` is given."""
    base_action: bool | None = None
    """Use the Φ-greedy action as the base action, to which the policy adds a learned residual. If unset, it
    follows `method`."""


class LQRConfig(Section):
    """The group `lqr`: the linear-quadratic regulator that supplies Φ and the base action."""

    state_weights: Annotated[tuple[Weight, ...], Many] = (1.0,)
    """Multipliers of the diagonal of the task's state cost matrix Q: one for all entries, or one for each
    error coordinate."""
    input_weight: Positive = 1.0
    """Multiplier of the task's input cost matrix R."""
    trust: Weight = 0.3
    """The residual action is attenuated where Φ is below this fraction of its value at a typical initial
    state. 0 disables the attenuation, and is the default with `solution`."""


class RewardConfig(Section):
    """The group `reward`: changes to the reward that the learner sees. Scores use the task's reward."""

    increment: bool = False
    """Replace the task's reward by the decrease Φ(s) − Φ(s'). With Φ in the critic, V = Φ + f."""
    kernel: bool = False
    """Use the critic Φ − TΦ, with a learned successor kernel T. Requires `reward.increment`."""
    shaping: Weight = 0.0
    """Coefficient of the potential-based shaping term Φ(s) − γΦ(s'), which preserves the optimal policy."""
    action_penalty: Weight = 0.0
    """Coefficient of a penalty on the squared distance between the action and the trim input, or 0 if the
    task has no equilibrium."""
    bounded: bool = True
    """Use log(1 + Φ) in place of Φ in the increment and shaping terms. In both cases Φ is divided by its
    mean over the initial states."""

    @property
    def needs_phi(self) -> bool:
        """Whether the reward is computed from Φ."""
        return self.increment or self.shaping > 0

    @property
    def is_changed(self) -> bool:
        """Whether the learner's reward differs from the task's."""
        return self.needs_phi or self.action_penalty > 0
