# Overlay: the policy also reads the primary camera's depth. Collect or convert with --depth.
data:
  window: {depth: [primary]}
