"""The config class of each workflow, composed of the config classes of its components."""

from typing import Annotated, Any, Final, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ctrl_rl.config.fields import (
    Count,
    Episodes,
    Fraction,
    Many,
    Positive,
    Section,
    UnitInterval,
    Weight,
    Whole,
    read_option,
)
from ctrl_rl.lyapunov.config import LQRConfig, LyapunovConfig, RewardConfig
from ctrl_rl.rl.losses.config import HJBConfig
from ctrl_rl.rl.off_policy.config import DDPGConfig
from ctrl_rl.rl.on_policy.config import PPOConfig, TrustRegionConfig
from ctrl_rl.solvers.hjb.config import SolverConfig
from ctrl_rl.solvers.roa.config import RegionConfig
from ctrl_rl.tasks.config import TaskConfig, TimingConfig, VaryConfig
from ctrl_rl.tasks.robot.config import RobotConfig

FORMAT_VERSION = 2
SOLVE_ALGO: Final = "hjb"
"""The value of `algo` that selects the solve workflow."""
TRAINING_EVALUATION_KEYS = ("evaluation.every", "evaluation.episodes")
"""The settings of the group `evaluation` that only training reads."""


class TimeConfig(Section):
    """The group `time`: settings in seconds, so that one config applies to every control period."""

    total: Positive | None = None
    """Simulated time to train for, summed over envs, in seconds. Determines `steps`."""
    discount_rate: Positive | None = None
    """Continuous-time discount rate, in 1/s. Determines `gamma` as exp(−rate × control period)."""
    warmup: Weight | None = None
    """Simulated time before the first update, in seconds. Determines `ddpg.warmup_steps`."""
    noise: Positive | None = None
    """Correlation time of the Ornstein-Uhlenbeck noise, in seconds. Determines `ddpg.ou_steps`."""
    updates_per_second: Positive | None = None
    """Number of critic updates per simulated second. Determines `ddpg.updates_per_step`."""
    between_evaluations: Positive | None = None
    """Simulated training time between evaluations, in seconds. Determines `evaluation.every`."""


class EvaluationConfig(Section):
    """The group `evaluation`: how the saved controller is selected and scored."""

    every: Count | None = None
    """Number of env steps between evaluations during training. If unset, ten evaluations per run, or fewer
    if they would take more than half as many env steps as training."""
    episodes: Episodes = 8
    """Number of episodes in each evaluation during training. Their mean return selects the saved policy."""
    final_episodes: Episodes = 20
    """Number of episodes that score the saved controller, from initial states not used to select it."""
    max_steps: Count = 10_000
    """Number of env steps after which an evaluation episode is truncated, if the env has no time limit."""


class ComputeConfig(Section):
    """The seed and the CPU resources of a workflow."""

    seed: Whole = 0
    """Seed of all random number generators."""
    threads: Annotated[Count, Field(le=1024)] | None = None
    """Total number of CPU threads. If unset, the number of usable cores, up to 8."""
    compile: bool | None = None
    """Compile the gradient step with Inductor. If unset, it is compiled when there are enough steps to
    amortize the compilation."""


class RunConfig(TimingConfig, ComputeConfig):
    """The settings that every run has, whether it was trained or solved."""

    format_version: Annotated[Count, Field(le=FORMAT_VERSION)] = FORMAT_VERSION
    """Format of a stored config.yaml. Settings that an older format lacks get the values of its runs."""
    task: str
    """The task: a built-in name, a Gymnasium id, file.py:name, or an MJCF file such as robot.xml."""
    algo: str
    """Name of the algorithm."""
    method: Literal["lyapunov", "plain"] = "lyapunov"
    """lyapunov enables Φ in the critic, the base action and the HJB loss. plain disables all three."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Device of the networks and buffers. auto selects CUDA for long training runs with large updates."""
    wandb: bool = False
    """Also log to Weights & Biases. A sweep agent enables it, and a config file cannot."""
    evaluation: EvaluationConfig = EvaluationConfig()


class TrainConfig(TaskConfig, RunConfig):
    """The settings of `train`. The algorithm and the task override some of these defaults."""

    algo: str = "ppo"
    """The algorithm: ppo, ddpg, trpo, npg, a2c, reinforce, lqr (the base action without learning), or
    file.py:name of an Algorithm subclass. hjb runs `solve` instead."""
    steps: Whole = 1_000_000
    """Number of env steps to train for, summed over envs. It is rounded up to a multiple of `envs`."""
    simulator: Literal["auto", "host", "torch", "warp"] = "auto"
    """Simulation backend for training: host runs on the CPU, torch steps a System on `device`, and warp steps
    a MuJoCo task, including a robot, on `device`. auto selects torch for a System on CUDA, else host."""
    envs: Annotated[Count, Field(le=2**20)] = 64
    """Number of envs that are stepped in parallel."""
    hidden: Annotated[tuple[Annotated[Count, Field(le=2**14)], ...], Many] = (64, 64)
    """Number of units in each hidden layer of the actor and the critic."""
    activation: Literal["tanh", "silu", "relu"] = "tanh"
    """Activation function of the hidden layers: tanh, silu or relu. The HJB loss differentiates the critic,
    so it works best with a smooth one."""
    gamma: Fraction = 0.99
    """Discount factor per env step, greater than 0 and at most 1."""
    episode_steps: Count | None = None
    """Number of env steps after which training episodes are truncated in seven of every eight envs, so that
    training samples more initial states."""
    exploring_starts: UnitInterval = 0.0
    """Fraction of training episodes that use the task's easier initial-state distribution, if it has one."""
    checkpoint_every: Count | None = None
    """Number of env steps between checkpoints. If unset, one per minute, or fewer if writing is slow."""
    phi: str | None = None
    """A user-defined Lyapunov function Φ of the observation, as file.py:name."""
    solution: str | None = None
    """Run directory of a nominal model's solve, with either objective. It supplies Φ and the base action."""
    extra_losses: Annotated[tuple[str, ...], Many] = ()
    """User-defined loss terms, each a function of (agent, batch), as file.py:name."""
    options: dict[str, Annotated[Any, BeforeValidator(read_option)]] = {}
    """Values that a user-defined algorithm or loss reads from `config.options`, each set as options.NAME."""
    ppo: PPOConfig = PPOConfig()
    trust_region: TrustRegionConfig = TrustRegionConfig()
    ddpg: DDPGConfig = DDPGConfig()
    time: TimeConfig = TimeConfig()
    lyapunov: LyapunovConfig = LyapunovConfig()
    hjb: HJBConfig = HJBConfig()
    reward: RewardConfig = RewardConfig()
    lqr: LQRConfig = LQRConfig()

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.algo == "lqr" and not self.uses_base_action:
            raise ValueError("algo lqr is the base action alone, so the base action cannot be switched off")
        reward = self.reward
        if reward.kernel and (not reward.increment or reward.shaping or reward.action_penalty):
            raise ValueError("reward.kernel values reward.increment alone, with no shaping or action penalty")
        has_gradient_loss = self.uses_hjb and self.hjb.form == "slope"
        if self.algo == "ddpg" and self.ddpg.advantage_rate and (has_gradient_loss or reward.kernel):
            raise ValueError("ddpg.advantage_rate works with neither hjb.form slope nor reward.kernel")
        return self

    def _resolve_switch(self, setting: bool | None) -> bool:
        return self.method == "lyapunov" if setting is None else setting

    @property
    def uses_phi_in_critic(self) -> bool:
        """Whether Φ is a term of the critic. The kernel critic gets Φ through the reward instead."""
        return self._resolve_switch(self.lyapunov.critic) and not self.reward.kernel

    @property
    def uses_base_action(self) -> bool:
        """Whether the policy is a residual on the Φ-greedy action."""
        return self._resolve_switch(self.lyapunov.base_action)

    @property
    def uses_hjb(self) -> bool:
        """Whether the critic's loss includes the HJB loss."""
        return self._resolve_switch(self.hjb.enabled) and self.hjb.weight > 0 and not self.reward.kernel


class CertifyConfig(ComputeConfig):
    """The settings of `certify` and `check_certificate`."""

    region: RegionConfig = RegionConfig()


class SolveConfig(CertifyConfig, RunConfig):
    """The settings of `solve`."""

    task: str
    """The System: a built-in name or file.py:name."""
    algo: Literal["hjb"] = SOLVE_ALGO
    """Always hjb. It marks a config file or an experiment's arm as a solve."""
    method: Literal["lyapunov", "plain"] = "lyapunov"
    """lyapunov learns the cost-to-go as a residual on the Riccati solution Φ. plain learns it without Φ."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Device of the HJB solver. auto selects the CPU."""
    objective: Literal["cost", "region"] = "cost"
    """cost solves the HJB equation for the optimal cost-to-go. region maximizes the proven region of
    attraction."""
    solver: SolverConfig = SolverConfig()


class EvaluateConfig(Section):
    """The settings of a run that `evaluate` can override. Those that are not given keep the run's values."""

    robot: RobotConfig = RobotConfig()
    vary: VaryConfig = VaryConfig()


COMMAND_CONFIGS: dict[str, type[Section]] = {
    "train": TrainConfig,
    "solve": SolveConfig,
    "certify": CertifyConfig,
    "evaluate": EvaluateConfig,
}
"""The config class of each command that takes settings."""
