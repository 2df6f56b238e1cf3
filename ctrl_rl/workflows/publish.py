"""The end of a training run: its controller, score, report and summary."""

from ctrl_rl.lyapunov.periodic import PeriodicRegulator
from ctrl_rl.runs.report import write_run_report
from ctrl_rl.workflows.baseline import score_baseline, select_policy
from ctrl_rl.workflows.evaluate import score_controller
from ctrl_rl.workflows.results import write_results
from ctrl_rl.workflows.saving import save_controller
from ctrl_rl.workflows.trainer import TIMED_PARTS, Trainer


def publish_run(trainer: Trainer) -> None:
    """Save the best policy that `trainer` evaluated, score the saved file, and write the run's results."""
    run = trainer.run
    task = trainer.job.task
    config = trainer.config
    record = trainer.record
    trainer.agent.policy.load_state_dict(trainer.best_policy)
    selection = select_policy(task, trainer.agent, config)
    save_controller(run, selection.policy, task, memory=selection.memory)
    scores = score_controller(run.controller, task, config)
    baseline_summary, baseline_steps = score_baseline(selection, scores, task, config)
    scoring_steps = record.evaluation_steps + scores.simulator_steps + baseline_steps
    regulators = [module for module in trainer.agent.modules() if isinstance(module, PeriodicRegulator)]
    model_steps = task.model_steps + sum(int(regulator.simulator_steps) for regulator in regulators)
    entries = {
        **scores.summary(),
        **baseline_summary,
        "steps": trainer.steps,
        "best_step": record.best_step,
        "simulator_steps": trainer.steps + model_steps + scoring_steps,
        "blow_ups": trainer.vec_env.divergence_count,
        "seconds": trainer.measure_total_seconds(),
        **{f"{part}_seconds": record.seconds[part] for part in TIMED_PARTS},
        "steps_per_second": trainer.steps / record.seconds["training"] if trainer.steps else None,
    }
    write_results(run, config, entries, write_run_report)
