description: PPO's main settings on Hopper. Change the task in the command.
method: bayes
metric: {name: eval_return, goal: maximize}
run_cap: 40
# In evaluations, of which a run has eleven.
early_terminate: {type: hyperband, min_iter: 3, eta: 2}
parameters:
  ppo.learning_rate: {distribution: log_uniform_values, min: 1.0e-4, max: 2.0e-3}
  ppo.critic_learning_rate: {distribution: log_uniform_values, min: 3.0e-4, max: 5.0e-3}
  ppo.noise_scale: {min: 0.3, max: 1.2}
  ppo.horizon: {values: [16, 32, 64]}
  ppo.epochs: {min: 4, max: 12}
  gamma: {values: [0.98, 0.99, 0.995]}
  hjb.weight: {distribution: log_uniform_values, min: 0.003, max: 0.3}
command: ["${env}", ctrl-rl, train, Hopper-v5, --algo=ppo, --steps=1e6, --evaluation.every=1e5, "${args}"]
