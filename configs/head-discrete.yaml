# Overlay: the paper's baseline of discretised actions.
model:
  network:
    head: {class_path: Discrete, prior_init_args: discard}
