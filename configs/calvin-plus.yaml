# `calvin`, with the wrist camera, the state and depth, and without clips. docs/overlays.md has the evidence.
# Convert the archive with --depth.
from_scratch: false
trainer: {max_steps: 120000}
data:
  window: {cameras: [primary, wrist], depth: [primary], state: true, horizon: 10}
  batch_size: 128
  clip_actions: false
model:
  optimizer: {warmup_steps: 8000, decay_steps: 120000}
  augmentation: {enabled: false}
