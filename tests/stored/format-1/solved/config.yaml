format_version: 1
task: pendulum
algo: hjb
method: lyapunov
steps: 0
seed: 0
device: cpu
threads: 1
compile: false
envs: 64
hidden:
- 64
- 64
activation: tanh
gamma: 0.99
control_period: null
episode_steps: null
exploring_starts: 0.0
checkpoint_every: null
phi: null
solution: null
extra_losses: []
options: {}
ppo:
  horizon: 32
  minibatch: 256
  epochs: 10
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
  batch: 256
  updates_per_step: 1.0
  learning_rate: 0.001
  critic_learning_rate: 0.001
  warmup_steps: 2000
  warmup_noise_scale: 0.7
  critic_warmup: 200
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
  effort: 0.05
  width: 4
  strategy: rollouts
evaluation:
  every: null
  episodes: 8
  final_episodes: 20
  max_steps: 10000
