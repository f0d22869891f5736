# Overlay: the policy also sees the wrist camera.
data:
  window: {cameras: [primary, wrist]}
