"""MJCF scenes of robots with any even number of three-joint legs."""

from importlib.resources import files

import numpy as np

QUADRUPED = files("ctrl_envs") / "quadruped.xml"
SERVO = 'position kp="60" kv="1" forcerange="-30 30"'
MOTOR = 'motor gear="-4" ctrlrange="-5 6"'
FLOOR = '<geom type="plane" size="0 0 1" contype="0" conaffinity="1"/>'
SEGMENT_LENGTH = 0.18
FOOT_RADIUS = 0.02
JOINTS = {"roll": ("1 0 0", "-.8 .8"), "hip": ("0 1 0", "-1.2 2.4"), "knee": ("0 1 0", "-2.7 0")}


def build_leg(name, x, y):
    roll, hip, knee = (
        f'<joint name="{name}_{joint}" axis="{axis}" range="{limits}"/>'
        for joint, (axis, limits) in JOINTS.items()
    )
    segment = f'<geom type="capsule" fromto="0 0 0 0 0 -{SEGMENT_LENGTH - 0.02}" size=".012" mass=".4"/>'
    foot = f'<geom name="{name}" pos="0 0 -{SEGMENT_LENGTH}" size="{FOOT_RADIUS}" mass=".03"/>'
    return f"""<body pos="{x} {y} 0">{roll}<geom size=".03" mass=".5"/>
      <body>{hip}{segment}<body pos="0 0 -{SEGMENT_LENGTH}">{knee}{segment}{foot}</body></body></body>"""


def build_walker(leg_count=4, actuator=SERVO, floor=FLOOR, base_joint="<freejoint/>", yaw=0.0, scene=""):
    """Return a scene with straight legs and no keyframe. The legs are named left0, right0, left1, ..."""
    half_length = 0.09 * leg_count / 2
    positions = {
        f"{side}{row}": (x, y)
        for row, x in enumerate(np.linspace(half_length, -half_length, leg_count // 2))
        for side, y in (("left", 0.12), ("right", -0.12))
    }
    legs = "".join(build_leg(name, *position) for name, position in positions.items())
    actuators = "".join(
        f'<{actuator} name="{name}_{joint}" joint="{name}_{joint}"/>'
        for name in positions
        for joint in JOINTS
    )
    return f"""<mujoco>
      <compiler angle="radian"/><option timestep="0.004" integrator="implicitfast"/>
      <default><joint armature=".01" damping=".1"/><geom contype="1" conaffinity="0"/></default>
      <worldbody>{floor}{scene}
        <body name="trunk" pos="0 0 1" euler="0 0 {yaw}">{base_joint}
          <geom type="box" size="{half_length + 0.03} .07 .04" mass="5"/>{legs}</body>
      </worldbody>
      <actuator>{actuators}</actuator>
    </mujoco>"""
