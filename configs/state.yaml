# Overlay: the policy also reads the robot's state.
data:
  window: {state: true}
