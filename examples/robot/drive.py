"""Moves the load by a metre. This needs numpy, onnxruntime and mujoco, and no torch."""

import sys

import mujoco

import ctrl_rl

controller = ctrl_rl.Controller.load("runs/crane/controller.onnx")
model = mujoco.MjModel.from_xml_path("envs/crane.xml")
data, period = mujoco.MjData(model), controller.interface.control_period
for _ in range(round(10 / period)):
    data.ctrl = controller(controller.observe(data.qpos, data.qvel, goal=[1, 0]))
    mujoco.mj_step(model, data, nstep=round(period / model.opt.timestep))

print(f"The trolley is at {data.qpos[0]:.3f} m, and the load swings by {data.qpos[1]:.3f} rad.")
assert abs(data.qpos - [1, 0]).max() < 0.01 and "torch" not in sys.modules
