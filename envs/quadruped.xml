<mujoco model="quadruped">
  <!-- A 12 kg robot dog with torque motors, and with straight legs and no keyframe, as a CAD export has. -->
  <compiler angle="radian"/>
  <option timestep="0.002"/>
  <visual><headlight ambient="0.4 0.4 0.4"/></visual>
  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.9 0.93 0.97" rgb2="1 1 1" width="32" height="32"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.8 0.8 0.8" rgb2="0.65 0.67 0.7" width="64" height="64"/>
    <material name="tiles" texture="tiles" texrepeat="2 2" texuniform="true"/>
  </asset>
  <default>
    <joint armature="0.01" damping="0.1" frictionloss="0.1"/>
    <geom type="capsule" contype="1" conaffinity="0" rgba="0.25 0.28 0.32 1"/>
    <motor ctrlrange="-24 24"/>
    <default class="abduction"><joint axis="1 0 0" range="-0.8 0.8"/></default>
    <default class="hip"><joint axis="0 1 0" range="-1.2 2.4"/></default>
    <default class="knee"><joint axis="0 1 0" range="-2.7 0"/></default>
    <default class="housing"><geom type="sphere" size="0.04" mass="0.6"/></default>
    <default class="thigh"><geom fromto="0 0 0 0 0 -0.2" size="0.018" mass="0.8"/></default>
    <default class="shank"><geom fromto="0 0 0 0 0 -0.18" size="0.011" mass="0.15"/></default>
    <default class="foot"><geom type="sphere" pos="0 0 -0.2" size="0.022" mass="0.04" rgba="0.1 0.1 0.1 1"/></default>
  </default>
  <worldbody>
    <light pos="0 0 3" dir="0 0 -1" directional="true"/>
    <geom name="floor" type="plane" size="0 0 0.05" material="tiles" contype="0" conaffinity="1" rgba="1 1 1 1"/>
    <body name="trunk" pos="0 0 0.43">
      <freejoint/>
      <geom type="box" size="0.2 0.065 0.05" mass="5.4" rgba="0.9 0.45 0.15 1"/>
      <geom type="box" pos="0.22 0 0.015" size="0.03 0.045 0.03" mass="0.2"/>
      <body name="front_left_housing" pos="0.18 0.11 0">
        <joint name="front_left_abduction" class="abduction"/>
        <geom class="housing"/>
        <body name="front_left_thigh">
          <joint name="front_left_hip" class="hip"/>
          <geom class="thigh"/>
          <body name="front_left_shank" pos="0 0 -0.2">
            <joint name="front_left_knee" class="knee"/>
            <geom class="shank"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="front_right_housing" pos="0.18 -0.11 0">
        <joint name="front_right_abduction" class="abduction"/>
        <geom class="housing"/>
        <body name="front_right_thigh">
          <joint name="front_right_hip" class="hip"/>
          <geom class="thigh"/>
          <body name="front_right_shank" pos="0 0 -0.2">
            <joint name="front_right_knee" class="knee"/>
            <geom class="shank"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_left_housing" pos="-0.18 0.11 0">
        <joint name="rear_left_abduction" class="abduction"/>
        <geom class="housing"/>
        <body name="rear_left_thigh">
          <joint name="rear_left_hip" class="hip"/>
          <geom class="thigh"/>
          <body name="rear_left_shank" pos="0 0 -0.2">
            <joint name="rear_left_knee" class="knee"/>
            <geom class="shank"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_right_housing" pos="-0.18 -0.11 0">
        <joint name="rear_right_abduction" class="abduction"/>
        <geom class="housing"/>
        <body name="rear_right_thigh">
          <joint name="rear_right_hip" class="hip"/>
          <geom class="thigh"/>
          <body name="rear_right_shank" pos="0 0 -0.2">
            <joint name="rear_right_knee" class="knee"/>
            <geom class="shank"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="front_left_abduction" joint="front_left_abduction"/>
    <motor name="front_left_hip" joint="front_left_hip"/>
    <motor name="front_left_knee" joint="front_left_knee"/>
    <motor name="front_right_abduction" joint="front_right_abduction"/>
    <motor name="front_right_hip" joint="front_right_hip"/>
    <motor name="front_right_knee" joint="front_right_knee"/>
    <motor name="rear_left_abduction" joint="rear_left_abduction"/>
    <motor name="rear_left_hip" joint="rear_left_hip"/>
    <motor name="rear_left_knee" joint="rear_left_knee"/>
    <motor name="rear_right_abduction" joint="rear_right_abduction"/>
    <motor name="rear_right_hip" joint="rear_right_hip"/>
    <motor name="rear_right_knee" joint="rear_right_knee"/>
  </actuator>
</mujoco>
