<mujoco model="quadrotor with a payload">
  <option timestep="0.01" wind="3 0 0" viscosity="0.1">
    <flag contact="disable"/>
  </option>
  <default>
    <geom mass="0" rgba=".25 .25 .3 1"/>
    <site type="cylinder" size=".08 .003"/>
    <motor ctrlrange="0 6"/>
  </default>
  <worldbody>
    <light pos="0 0 10" directional="true"/>
    <body name="body">
      <freejoint/>
      <!-- The System's 1 kg, and 0.3 kg that hangs off centre. -->
      <inertial pos=".02 -.015 -.02" mass="1.3" diaginertia="0.024 0.024 0.042"/>
      <geom type="capsule" fromto=".2 0 0 -.2 0 0" size=".01"/>
      <geom type="capsule" fromto="0 .2 0 0 -.2 0" size=".01"/>
      <geom type="box" pos=".087 -.065 -.087" size=".03 .03 .03" rgba=".8 .3 .1 1"/>
      <site name="front" pos=".2 0 0"/>
      <site name="left" pos="0 .2 0"/>
      <site name="back" pos="-.2 0 0"/>
      <site name="right" pos="0 -.2 0"/>
    </body>
  </worldbody>
  <actuator>
    <motor site="front" gear="0 0 1 0 0 .05"/>
    <motor site="left" gear="0 0 1 0 0 -.05"/>
    <motor site="back" gear="0 0 1 0 0 .05"/>
    <motor site="right" gear="0 0 1 0 0 -.05"/>
  </actuator>
</mujoco>
