format_version: 1
task: /project/plant.py:system
algo: hjb
method: lyapunov
objective: region
steps: 0
seed: 0
device: cpu
simulator: auto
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
wandb: false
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
  return_steps: 1
  favour_recent: false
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
  form: residual
  weight: 0.03
  fraction: 0.125
reward:
  increment: false
  kernel: false
  shaping: 0.0
  action_penalty: 0.0
  bounded: true
lqr:
  state_weights:
  - 1.0
  input_weight: 1.0
  trust: 0.3
solver:
  effort: 1.0
  width: null
  strategy: auto
region:
  effort: 0.004
  width: 4
  proof_seconds: 1200.0
robot:
  keyframe: null
  pose: []
  joints: []
  position_weight: 10.0
  velocity_weight: 0.3
  weights: {}
  integral_rate: 2.0
  integral_clip: 0.3
  start_distance: 0.2
  start_angle: 0.2
  start_speed: 0.2
  start_spin: 0.2
  tolerance: 0.05
  angle_tolerance: null
  episode_seconds: 5.0
  escape: 10.0
vary:
  mass: 0.0
  friction: 0.0
  gain: 0.0
  push: 0.0
  noise: 0.0
  delay: 0.0
evaluation:
  every: null
  episodes: 8
  final_episodes: 20
  max_steps: 10000
