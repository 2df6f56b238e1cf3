description: >-
  One DDPG config, stated in seconds, at three control rates. Every arm gets the same seconds of experience and
  the same number of updates. Returns are minus the cost of 5 s, so they compare across rates.
seeds: [10, 11, 12]
settings:
  task: pendulum
  algo: ddpg
  method: plain
  envs: 64
  compile: true
  time:
    total: 3200
    discount_rate: 0.5
    warmup: 100
    noise: 0.3
    updates_per_second: 5
    between_evaluations: 400
  ddpg: {noise: ou, noise_scale: 0.4, replay_size: 2e6}
  evaluation: {episodes: 100, final_episodes: 1000}
arms:
  advantage rate:
    ddpg.advantage_rate: true
    grid: &rates {control_period: [0.002, 0.01, 0.05]}
  advantage rate and Φ:
    ddpg.advantage_rate: true
    method: lyapunov
    grid: *rates
  plain DDPG:
    grid: *rates
