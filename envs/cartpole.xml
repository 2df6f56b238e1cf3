<mujoco model="cart-pole">
  <option timestep="0.01" integrator="implicitfast">
    <flag contact="disable"/>
  </option>
  <worldbody>
    <geom name="rail" type="capsule" fromto="-2.4 0 0 2.4 0 0" size="0.01"/>
    <body name="cart">
      <joint name="slider" type="slide" axis="1 0 0" damping="1" frictionloss="0.3"/>
      <geom type="box" size="0.1 0.05 0.05" mass="1.3"/>
      <body name="pole">
        <joint name="hinge" axis="0 1 0" damping="0.05"/>
        <geom type="capsule" fromto="0 0 0 0 0 0.5" size="0.01" mass="0"/>
        <geom type="sphere" pos="0 0 0.5" size="0.03" mass="0.39"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="slider" ctrlrange="-10 10"/>
  </actuator>
</mujoco>
