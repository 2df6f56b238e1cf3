description: DDPG's main settings on HalfCheetah. Change the task in the command.
method: bayes
metric: {name: eval_return, goal: maximize}
run_cap: 30
# In evaluations, of which a run has eleven.
early_terminate: {type: hyperband, min_iter: 3, eta: 2}
parameters:
  ddpg:
    parameters:
      learning_rate: {distribution: log_uniform_values, min: 1.0e-4, max: 3.0e-3}
      critic_learning_rate: {distribution: log_uniform_values, min: 3.0e-4, max: 3.0e-3}
      polyak: {distribution: log_uniform_values, min: 0.003, max: 0.05}
      noise_scale: {min: 0.05, max: 0.4}
      twin_critics: {values: [true, false]}
  hidden: {values: [[128, 128], [256, 256]]}
  gamma: {values: [0.98, 0.99]}
command:
  ["${env}", ctrl-rl, train, HalfCheetah-v5, --algo=ddpg, --steps=1e5, --evaluation.every=1e4, "${args_json_file}"]
