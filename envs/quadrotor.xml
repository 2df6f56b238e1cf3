<mujoco model="quadrotor">
  <option timestep="0.005"/>
  <default>
    <geom contype="0" conaffinity="0" rgba=".25 .25 .3 1"/>
    <!-- Each rotor gives up to 6 N, with a lag of 20 ms. The weight is 9.8 N. -->
    <general dyntype="filterexact" dynprm="0.02" ctrlrange="0 6"/>
  </default>
  <asset>
    <texture name="tiles" type="2d" builtin="checker" rgb1=".8 .8 .8" rgb2=".6 .65 .7" width="64" height="64"/>
    <material name="tiles" texture="tiles" texrepeat="1 1" texuniform="true"/>
  </asset>
  <worldbody>
    <light pos="0 0 10" directional="true"/>
    <geom name="floor" type="plane" size="20 20 1" material="tiles" rgba="1 1 1 1" conaffinity="1"/>
    <body name="body" pos="0 0 3">
      <freejoint name="body"/>
      <inertial pos="0 0 0" mass="1" diaginertia="0.008 0.008 0.014"/>
      <geom type="box" size=".17 .17 .02" contype="1" group="3"/>
      <geom type="box" size=".06 .04 .025" rgba=".8 .3 .1 1"/>
      <geom type="capsule" fromto=".12 .12 0 -.12 -.12 0" size=".01"/>
      <geom type="capsule" fromto=".12 -.12 0 -.12 .12 0" size=".01"/>
      <site name="front_left" pos=".12 .12 .015" type="cylinder" size=".07 .003"/>
      <site name="back_left" pos="-.12 .12 .015" type="cylinder" size=".07 .003"/>
      <site name="back_right" pos="-.12 -.12 .015" type="cylinder" size=".07 .003"/>
      <site name="front_right" pos=".12 -.12 .015" type="cylinder" size=".07 .003"/>
    </body>
  </worldbody>
  <actuator>
    <general name="front_left" site="front_left" gear="0 0 1 0 0 .02"/>
    <general name="back_left" site="back_left" gear="0 0 1 0 0 -.02"/>
    <general name="back_right" site="back_right" gear="0 0 1 0 0 .02"/>
    <general name="front_right" site="front_right" gear="0 0 1 0 0 -.02"/>
  </actuator>
  <keyframe>
    <key name="hover" qpos="0 0 3 1 0 0 0"/>
  </keyframe>
</mujoco>
