description: The other policy-gradient algorithms with their defaults, on seeds that were not used to try them.
seeds: [0, 1, 2]
settings: {task: HalfCheetah-v5}
arms:
  TRPO: {algo: trpo}
  NPG: {algo: npg}
  A2C: {algo: a2c}
  REINFORCE: {algo: reinforce}
