"""Which settings a run does not read, and why. Users may not set those, and config.yaml omits them."""

from collections.abc import Collection, Iterable

from ctrl_rl.config.reading import (
    OPTIONS,
    Settings,
    explain_foreign_setting,
    format_unread_setting,
    get_group,
    list_fields,
)
from ctrl_rl.config.seconds import CONVERSIONS
from ctrl_rl.config.workflows import TRAINING_EVALUATION_KEYS, RunConfig, SolveConfig, TrainConfig
from ctrl_rl.errors import InputError
from ctrl_rl.rl.algorithm import ALGORITHM_SETTINGS, Algorithm
from ctrl_rl.rl.registry import ALGORITHMS
from ctrl_rl.tasks.task import SETTING_GROUP_TASKS, Task

Reasons = dict[str, str]
"""By dotted key, a clause that says why the setting is not read."""

TRAINING_LOOP_SETTINGS = ("time", "episode_steps", "exploring_starts", "checkpoint_every", "evaluation.every")
LQR_WEIGHTS = ("lqr.state_weights", "lqr.input_weight")
HJB_LOSS_SETTINGS = ("hjb.form", "hjb.weight", "hjb.fraction")


def _expand_groups(config_class: type[RunConfig], names: Collection[str]) -> list[str]:
    return [key for key in list_fields(config_class) if key in names or get_group(key) in names]


def _assign_reason(config_class: type[RunConfig], names: Collection[str], reason: str) -> Reasons:
    return dict.fromkeys(_expand_groups(config_class, names), reason)


def find_foreign_settings(config_class: type[RunConfig], keys: Iterable[str]) -> Reasons:
    """Return the reason for each of the dotted `keys` that `config_class` does not have."""
    return {
        key: explain_foreign_setting(key, config_class)
        for key in keys
        if get_group(key) not in config_class.model_fields
    }


def find_unread_task_settings(task: Task | None) -> Reasons:
    """Return the settings that are for other kinds of task than `task`. None stands for an MJCF file."""
    groups = tuple(SETTING_GROUP_TASKS) if task is None else task.setting_groups
    reasons: Reasons = {} if task is None else dict(task.unused_settings)
    for group, (_, description) in SETTING_GROUP_TASKS.items():
        if group not in groups:
            reasons |= _assign_reason(
                TrainConfig, [group], f"it is for {description}, which this task is not"
            )
    if task is None or not task.has_equations:
        hint = ". Set robot.episode_seconds" if "robot" in groups else ""
        reasons["episode_seconds"] = f"episode_seconds is for a ctrl_rl.System, which this task is not{hint}"
    return reasons


def _explain_unread_algorithm_setting(key: str, config: TrainConfig, read_keys: Collection[str]) -> str:
    is_group_read = any(get_group(read_key) == get_group(key) for read_key in read_keys)
    if not is_group_read:
        return f"algo {config.algo} does not read it"
    if key in HJB_LOSS_SETTINGS and not config.uses_hjb:
        return "the HJB loss is disabled, by method plain, hjb.enabled or reward.kernel"
    if key in ("ddpg.ou_steps", "time.noise") and config.algo == "ddpg":
        return "it is for ddpg.noise ou"
    if get_group(key) == "ddpg" and config.ddpg.advantage_rate:
        return f"algo {config.algo} does not read it with ddpg.advantage_rate"
    if config.reward.kernel:
        return f"algo {config.algo} does not read it with reward.kernel"
    if get_group(key) == "reward":
        return "it is for reward.increment and reward.shaping"
    return f"algo {config.algo} does not read it"


def _find_unread_algorithm_settings(config: TrainConfig, algorithm: type[Algorithm]) -> Reasons:
    read_keys = algorithm.get_used_settings(config)
    if read_keys is None:
        return {}
    reasons = {
        key: _explain_unread_algorithm_setting(key, config, read_keys)
        for key in _expand_groups(TrainConfig, ALGORITHM_SETTINGS)
        if key not in read_keys
    }
    if not config.extra_losses or "extra_losses" in reasons:
        reasons[OPTIONS] = "options are for a user-defined algo or extra_losses, and this run has neither"
    return reasons


def _find_unread_regulator_settings(config: TrainConfig, algorithm: type[Algorithm], task: Task) -> Reasons:
    if task.get_robot() is not None:
        return {}  # Its regulator is always scored, as a baseline.
    if config.solution is None and task.get_periodic_problem() is not None:
        reasons = _assign_reason(TrainConfig, ["lqr"], "the regulator of a gait has no such settings")
        needs_phi = config.uses_phi_in_critic or config.reward.needs_phi
        if not (config.uses_base_action or (needs_phi and config.phi is None)):
            reasons["gait.iterations"] = (
                "the run uses the gait's Φ neither as its base action nor in its critic"
            )
        return reasons
    # Calling `equilibrium` would linearize the plant, so only its presence is checked.
    if config.solution is None and getattr(task.equilibrium, "__func__", None) is Task.equilibrium:
        return _assign_reason(TrainConfig, ["lqr"], "this task has no equilibrium, and so no regulator")
    reasons = {}
    needs_phi = config.uses_phi_in_critic or config.reward.needs_phi
    has_other_phi = config.phi is not None or task.phi is not None
    if config.solution is not None:
        reasons |= dict.fromkeys(LQR_WEIGHTS, "solution replaces the linear-quadratic regulator")
    elif not config.uses_base_action and (has_other_phi or not needs_phi):
        reason = "the run uses the linear-quadratic regulator neither as its base action nor as its Φ"
        reasons |= dict.fromkeys(LQR_WEIGHTS, reason)
    if not (algorithm.learns and config.uses_base_action):
        reasons["lqr.trust"] = "the run learns no residual on a base action"
    return reasons


def explain_no_learning(config: TrainConfig) -> str:
    """Return why the settings of the training loop are not read if the algo of `config` does not learn."""
    return f"algo {config.algo} does not learn, so it takes no training steps"


def find_unread_train_settings(config: TrainConfig, algorithm: type[Algorithm], task: Task) -> Reasons:
    """Find the settings that a training run does not read.

    Args:
        config: The run's config, whose switches disable some settings.
        algorithm: Declares the settings that it reads. A user-defined one may read any.
        task: The run's task.

    Returns:
        The reason for each such setting of `TrainConfig`.
    """
    reasons = find_unread_task_settings(task)
    if config.algo in ALGORITHMS:
        reasons |= _find_unread_algorithm_settings(config, algorithm)
        reasons |= _find_unread_regulator_settings(config, algorithm, task)
    reasons |= {key: reasons[step_key] for key, (step_key, _) in CONVERSIONS.items() if step_key in reasons}
    if not algorithm.learns:
        reasons |= _assign_reason(TrainConfig, TRAINING_LOOP_SETTINGS, explain_no_learning(config))
    return reasons


def find_unread_solve_settings(config: SolveConfig) -> Reasons:
    """Return the reason for each setting of `config` that its objective does not read."""
    reason = "it is for the evaluations during training, and solve does not train"
    reasons = dict.fromkeys(TRAINING_EVALUATION_KEYS, reason)
    if config.objective == "cost":
        return reasons | _assign_reason(SolveConfig, ["region"], "it is for objective region")
    return reasons | _assign_reason(SolveConfig, ["solver", "method"], "it is for objective cost")


def check_given_settings(given: Settings, reasons: Reasons, optional_keys: Collection[str]) -> Reasons:
    """Refuse the given settings that a run does not read. None and an empty list count as not given.

    Args:
        given: The user's settings, by dotted key.
        reasons: The settings that the run does not read. A group's name stands for all its keys.
        optional_keys: Dotted keys that are ignored instead of refused.

    Returns:
        The reason for each given setting that is ignored.

    Raises:
        InputError: It names each refused setting, with the reason.
    """
    ignored = {}
    messages = []
    for key, value in given.items():
        reason = reasons.get(key, reasons.get(get_group(key)))
        is_unset = value is None or (isinstance(value, list | tuple) and not value)
        if reason is None or is_unset:
            continue
        if key in optional_keys:
            ignored[key] = reason
        else:
            messages.append(format_unread_setting(key, reason))
    if messages:
        raise InputError(" ".join(messages))
    return ignored
