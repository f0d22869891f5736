# Overlay: flow matching on the same trunk, sampled in two steps.
model:
  network:
    head: {class_path: Flow, prior_init_args: keep, init_args: {steps: 2}}
