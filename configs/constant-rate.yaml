# Overlay: no warm-up and no decay, as in the second row of the paper's Table 2.
model:
  optimizer: {warmup_steps: 0, decay_steps: null}
