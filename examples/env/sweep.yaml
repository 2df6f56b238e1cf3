method: grid
metric: {name: eval_return, goal: maximize}
parameters:
  ppo.learning_rate: {values: [3e-4, 3e-3]}
  options.effort: {values: [0.01, 1]}
command: ["${env}", ctrl-rl, train, --config, base.yaml, "${args}"]
