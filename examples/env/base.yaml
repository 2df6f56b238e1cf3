task: puck.py:make
phi: puck.py:phi
extra_losses: puck.py:effort
options: {effort: 0.01}
steps: 4096
gamma: 0.9
ppo: {horizon: 64, epochs: 4}
