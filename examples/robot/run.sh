#!/bin/sh -e
# Your own MuJoCo model: train, then drive it from a Python that need not have torch.
ctrl-rl train envs/crane.xml --out runs/crane --steps 20480 --vary.mass 0.3 --robot.start-distance 1
"${ROBOT_PYTHON:-python}" drive.py
