format_version: 1
task: pendulum
algo: ppo
method: lyapunov
steps: 128
seed: 0
device: cpu
threads: 1
compile: false
envs: 8
hidden:
- 4
activation: tanh
gamma: 0.97
control_period: null
episode_steps: null
exploring_starts: 0.0
checkpoint_every: null
phi: null
solution: null
extra_losses: []
options: {}
ppo:
  horizon: 16
  minibatch: 64
  epochs: 2
  learning_rate: 0.0005
  critic_learning_rate: 0.001
  clip: 0.2
  gae_lambda: 0.95
  critic_warmup: 8
  noise_scale: 0.6
trust_region:
  max_kl: 0.03
  damping: 0.1
  iterations: 15
ddpg:
  batch: 32
  updates_per_step: 0.25
  learning_rate: 0.001
  critic_learning_rate: 0.001
  warmup_steps: 64
  warmup_noise_scale: 0.7
  critic_warmup: 4
  replay_size: 1000000
  polyak: 0.01
  noise: gaussian
  noise_scale: 0.15
  ou_steps: 7.0
  advantage_rate: false
  twin_critics: true
  target_smoothing: true
  delayed_actor: true
  layer_norm: true
  residual_penalty: 0.001
time:
  total: null
  discount_rate: null
  warmup: null
  noise: null
  updates_per_second: null
  between_evaluations: null
lyapunov:
  critic: null
  base_action: null
hjb:
  enabled: null
  weight: 0.03
  fraction: 0.125
lqr:
  state_weights:
  - 1.0
  input_weight: 1.0
  trust: 0.3
solver:
  effort: 1.0
  width: null
  strategy: auto
evaluation:
  every: null
  episodes: 4
  final_episodes: 4
  max_steps: 10000
