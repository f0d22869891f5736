# Overlay: the paper's baseline of a small diffusion head on the trunk's outputs.
model:
  network:
    head: {class_path: MlpDiffusion, prior_init_args: keep}
