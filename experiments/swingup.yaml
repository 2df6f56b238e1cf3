description: The HJB solver's defaults on plants that must swing up.
seeds: [10, 11, 12]
settings: {algo: hjb}
arms:
  acrobot: {task: acrobot}
  cartpole: {task: cartpole}
  pendulum-cfvi: {task: pendulum-cfvi}
