# Your own robot, on one GPU. The network is that of --init_from, and reads all the data's cameras and its state.
from_scratch: false
inherit: true
trainer: {max_steps: 10000, gradient_clip_val: 1.0}
data: {batch_size: 32}
model:
  optimizer: {warmup_steps: 500, decay_steps: 10000}
