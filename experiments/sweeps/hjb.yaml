description: The HJB solver's width and effort on a smooth problem. Change the System in the command.
method: bayes
metric: {name: collocation_error, goal: minimize}
run_cap: 16
# In Newton iterations. The sampled region grows for the first twenty or so, which earlier errors do not show.
early_terminate: {type: hyperband, min_iter: 30, eta: 2}
parameters:
  solver.width: {distribution: q_uniform, min: 12, max: 40, q: 4}
  solver.effort: {distribution: log_uniform_values, min: 0.5, max: 2}
  method: {values: [lyapunov, plain]}
command: ["${env}", ctrl-rl, solve, converse-4, --solver.strategy=collocation, "${args}"]
