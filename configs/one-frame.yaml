# Overlay: the policy sees the current frame only.
data:
  window: {frames: 1}
