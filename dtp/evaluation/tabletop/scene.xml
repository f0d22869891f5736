<!-- x points to the right of the primary camera, y away from it, z up. Lengths are in metres. -->
<mujoco model="tabletop">
  <compiler angle="radian"/>
  <!-- The elliptic cone and impratio keep a held block from creeping out of the fingers. -->
  <option timestep="0.005" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <default>
    <geom type="box" solref="0.01 1"/>
    <default class="block">
      <geom size="0.035 0.015 0.015" mass="0.05" friction="0.6"/>
    </default>
    <default class="hand">
      <geom contype="2" conaffinity="1" rgba="0.25 0.27 0.31 1"/>
    </default>
    <default class="slide">
      <joint type="slide"/>
      <position kp="1000" dampratio="1" forcerange="-15 15"/>
    </default>
    <default class="turn">
      <joint type="hinge" armature="0.002"/>
      <position kp="8" dampratio="1" forcerange="-2 2"/>
    </default>
    <default class="finger">
      <joint type="slide" range="0 0.03" armature="0.05"/>
      <position kp="400" dampratio="1"/>
    </default>
  </default>

  <worldbody>
    <geom name="table" type="plane" size="0 0 1" friction="0.6" rgba="0.62 0.56 0.48 1"/>
    <camera name="primary" pos="0 -0.27 0.42" xyaxes="1 0 0 0 0.84 0.543" fovy="50"/>
    <body name="plate" mocap="true">
      <geom name="plate" type="cylinder" size="0.045 0.0005" contype="0" conaffinity="0" rgba="1 1 1 1"/>
    </body>
    <body name="red"><freejoint/><geom name="red" class="block" rgba="0.9 0.12 0.1 1"/></body>
    <body name="green"><freejoint/><geom name="green" class="block" rgba="0.1 0.75 0.2 1"/></body>
    <body name="blue"><freejoint/><geom name="blue" class="block" rgba="0.12 0.3 0.95 1"/></body>

    <!-- The origin is between the fingertips. The joint order makes roll, pitch and yaw fixed-axis angles. -->
    <body name="hand" childclass="hand" gravcomp="1">
      <joint name="x" class="slide" axis="1 0 0"/>
      <joint name="y" class="slide" axis="0 1 0"/>
      <joint name="z" class="slide" axis="0 0 1"/>
      <joint name="yaw" class="turn" axis="0 0 1"/>
      <joint name="pitch" class="turn" axis="0 1 0"/>
      <joint name="roll" class="turn" axis="1 0 0"/>
      <geom name="palm" size="0.01 0.04 0.007" pos="0 0 0.072" mass="0.3"/>
      <camera name="wrist" pos="0.024 0 0.062" fovy="110"/>
      <body name="left" gravcomp="1">
        <joint name="left" class="finger" axis="0 1 0"/>
        <geom name="left" size="0.008 0.003 0.0375" pos="0 0.003 0.0275" mass="0.02" friction="1" condim="4"/>
      </body>
      <body name="right" gravcomp="1">
        <joint name="right" class="finger" axis="0 -1 0"/>
        <geom name="right" size="0.008 0.003 0.0375" pos="0 -0.003 0.0275" mass="0.02" friction="1" condim="4"/>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position joint="x" class="slide"/>
    <position joint="y" class="slide"/>
    <position joint="z" class="slide"/>
    <position joint="roll" class="turn"/>
    <position joint="pitch" class="turn"/>
    <position joint="yaw" class="turn"/>
    <position joint="left" class="finger"/>
    <position joint="right" class="finger"/>
  </actuator>
</mujoco>
