<mujoco model="crane">
  <option timestep="0.005"/>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <body name="trolley" pos="0 0 2">
      <joint name="travel" type="slide" axis="1 0 0" damping="1"/>
      <geom type="box" size="0.15 0.1 0.05" mass="4"/>
      <body name="load">
        <joint name="swing" axis="0 1 0" damping="0.02"/>
        <geom type="capsule" fromto="0 0 0 0 0 -0.8" size="0.005" mass="0.05"/>
        <geom type="sphere" pos="0 0 -0.8" size="0.08" mass="2"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="travel" ctrlrange="-30 30"/></actuator>
</mujoco>
