"""Small MJCF models, each with a difficulty that real ones have."""

import itertools
from importlib.resources import files

import mujoco
import numpy as np

QUADROTOR = files("ctrl_envs") / "quadrotor.xml"
MOTORS = '<motor name="upper" joint="shoulder" {0}/><motor name="lower" joint="elbow" {0}/>'
SERVOS = '<position joint="shoulder" kp="60"/><position joint="elbow" kp="30"/>'
FILTERED = MOTORS.format('ctrlrange="-30 30" dyntype="filter" dynprm="0.05"').replace("motor", "general")
LOOSE_BOX = '<body name="box" pos="2 0 0"><freejoint/><geom size=".1"/></body>'


def arm(actuators=None, scene="", joint=""):
    """Two links of 1 kg and 0.5 m. The keyframe holds them out against gravity, and has no ctrl."""
    rest = " 2 0 0 1 0 0 0" if scene else ""
    return f"""<mujoco>
      <default><joint axis="0 -1 0" {joint}/><geom contype="0" conaffinity="0"/></default>
      <worldbody>
        <body><joint name="shoulder"/><geom type="capsule" fromto="0 0 0 .5 0 0" size=".02" mass="1"/>
          <body pos=".5 0 0"><joint name="elbow" range="-120 120"/>
            <geom type="capsule" fromto="0 0 0 .5 0 0" size=".02" mass="1"/></body></body>
        {scene}
      </worldbody>
      <actuator>{actuators or MOTORS.format('ctrlrange="-30 30"')}</actuator>
      <keyframe><key name="out" qpos="0.3 0.6{rest}"/><key name="up" qpos="1.5708 0{rest}"/></keyframe>
    </mujoco>"""


def arm_torques(shoulder, elbow):
    lower = 9.81 * 0.25 * np.cos(shoulder + elbow)
    return np.array([9.81 * 0.75 * np.cos(shoulder) + lower, lower])


EVERY_JOINT = """<mujoco>
  <option gravity="0 0 0"/>
  <default><geom size=".1" contype="0" conaffinity="0"/><general ctrlrange="-5 5"/></default>
  <worldbody>
    <body><joint name="rail" type="slide"/><geom/>
      <body pos="0 .3 0"><joint name="*/ wheel ??/"/><geom/>
        <body pos=".3 0 0"><joint name="wrist" type="ball"/><geom/></body></body></body>
    <body name="float" pos="0 0 2"><freejoint/><geom/><site name="centre"/>
      <body pos=".2 0 0"><joint name="flap" range="-400 400" stiffness="1" damping=".1"/><geom/></body></body>
  </worldbody>
  <actuator>
    <general joint="rail" dyntype="filter" dynprm=".03"/><general joint="*/ wheel ??/"/>
    <general joint="wrist" gear="1 0 0"/><general joint="wrist" gear="0 1 0"/>
    <general joint="wrist" gear="0 0 1"/>
    <general site="centre" gear="1 0 0 0 0 0"/><general site="centre" gear="0 1 0 0 0 0"/>
    <general site="centre" gear="0 0 1 0 0 0"/><general site="centre" gear="0 0 0 1 0 0"/>
    <general site="centre" gear="0 0 0 0 1 0"/><general site="centre" gear="0 0 0 0 0 1"/>
  </actuator>
</mujoco>"""

STANDING = """<mujoco>
  <worldbody><geom type="plane" size="5 5 1"/>
    <body name="base" pos="0 0 .05"><freejoint/><geom type="box" size=".4 .4 .05" mass="20"/>
      <body pos="0 0 .1"><joint name="pole" axis="0 1 0"/>
        <geom type="capsule" fromto="0 0 0 0 0 .5" size=".02" mass=".5"/></body></body></worldbody>
  <actuator><motor joint="pole" ctrlrange="-3 3"/></actuator>
</mujoco>"""


def saved(directory, text):
    (file := directory / "robot.xml").write_text(text, "utf-8")
    return file


def fly(file, controller, seconds, goal=None, prepare=lambda model, data: None):
    """In plain MuJoCo, from the trained goal. The final MjData."""
    model = mujoco.MjModel.from_xml_path(str(file))
    data = mujoco.MjData(model)
    period = controller.interface.control_period
    data.qpos = controller.interface.robot.goal
    data.act = controller.interface.robot.act_trim
    prepare(model, data)
    controller.reset()
    while data.time < seconds:
        data.ctrl = controller(controller.observe(data.qpos, data.qvel, goal, data.act))
        mujoco.mj_step(model, data, round(period / model.opt.timestep))
    return data


def build_slider(actuator, joint="", extra=""):
    """Return a mass of 1 kg on a horizontal rail named x."""
    return f"""<mujoco><option integrator="implicitfast"/>
      <worldbody><body><joint name="x" type="slide" axis="1 0 0" {joint}/><geom size=".1" mass="1"/></body>
      </worldbody><actuator>{actuator}</actuator>{extra}
    </mujoco>"""


def build_cart_pole(actuator='<motor joint="x" ctrlrange="-20 20"/>'):
    """Return a cart with an upright pole."""
    return f"""<mujoco><option integrator="implicitfast"/>
      <default><geom contype="0" conaffinity="0"/></default>
      <worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size=".1" mass="1"/>
        <body><joint name="pole" axis="0 1 0"/>
          <geom type="capsule" fromto="0 0 0 0 0 .8" size=".02" mass=".2"/></body></body>
      </worldbody><actuator>{actuator}</actuator>
    </mujoco>"""


QUADRUPED_HEIGHT = 0.34
"""Of the torso, when the feet just touch the floor."""


def build_quadruped(height=QUADRUPED_HEIGHT, actuator='position kp="80" ctrlrange="-1.2 1.2"', floor=True):
    """Return a robot of 9 kg with two joints in each bent leg. With servos, it stands by itself."""
    legs = []
    actuators = []
    for index, (x, y) in enumerate(itertools.product((-0.22, 0.22), (-0.14, 0.14))):
        legs.append(
            f"""<body pos="{x} {y} 0"><joint name="hip{index}"/><geom fromto="0 0 0 -.1 0 -.16" mass=".6"/>
              <body pos="-.1 0 -.16"><joint name="knee{index}"/><geom fromto="0 0 0 .1 0 -.16" mass=".15"/>
              </body></body>"""
        )
        actuators += [f'<{actuator} joint="{joint}{index}"/>' for joint in ("hip", "knee")]
    return f"""<mujoco><option timestep=".004" integrator="implicitfast"/>
      <default><joint axis="0 1 0" range="-70 70" damping="1.5" armature=".02"/>
        <geom type="capsule" size=".02" conaffinity="0"/></default>
      <worldbody>{'<geom type="plane" size="5 5 1" conaffinity="1"/>' if floor else ""}
        <body name="torso" pos="0 0 {height}"><freejoint/><geom type="box" size=".25 .1 .04" mass="6"/>
          {"".join(legs)}</body>
      </worldbody><actuator>{"".join(actuators)}</actuator>
    </mujoco>"""


def simulate(file, compute_ctrl, seconds, qpos, qvel=0.0, act=0.0, period=0.02):
    """Return qpos after each control period in plain MuJoCo, shape (periods, nq)."""
    model = mujoco.MjModel.from_xml_path(str(file))
    data = mujoco.MjData(model)
    data.qpos = qpos
    data.qvel = qvel
    data.act = act
    trajectory = []
    for _ in range(round(seconds / period)):
        data.ctrl = compute_ctrl(data)
        mujoco.mj_step(model, data, round(period / model.opt.timestep))
        trajectory.append(data.qpos.copy())
    return np.array(trajectory)


def track_goal(file, controller, seconds, goal=None, qpos=None, qvel=0.0):
    """Return `simulate`'s trajectory under a controller, by default from rest at the trained goal."""
    layout = controller.interface.robot
    controller.reset()
    return simulate(
        file,
        lambda data: controller(controller.observe(data.qpos, data.qvel, goal, data.act)),
        seconds,
        layout.goal if qpos is None else qpos,
        qvel,
        layout.act_trim,
    )
