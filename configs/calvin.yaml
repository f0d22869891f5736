# The paper's fine-tuning on CALVIN. It starts from --init_from, unless --from_scratch true is given.
from_scratch: false
trainer: {max_steps: 120000} # 15 epochs of ABC.
data:
  window: {horizon: 10}
  batch_size: 128 # 4 GPUs x 32.
  clip_windows: 4
  clip_actions: false
model:
  optimizer: {warmup_steps: 8000, decay_steps: 120000}
  augmentation: {enabled: false}
