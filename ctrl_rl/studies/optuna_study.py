"""In-memory Optuna studies. A sweep's state is its own files, from which each decision builds a study."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import optuna


def create_study(
    sampler: optuna.samplers.BaseSampler | None = None, pruner: optuna.pruners.BasePruner | None = None
) -> optuna.Study:
    """Return an empty study that minimizes with `sampler` and `pruner`, without logging its creation."""
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler, pruner=pruner, direction="minimize")
    finally:
        optuna.logging.set_verbosity(verbosity)
