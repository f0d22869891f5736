# The base of the ablations: a small network that sees what the paper's sees, two frames of one camera, and no state.
trainer: {max_steps: 2000, val_check_interval: 100, gradient_clip_val: 1.0}
checkpoints: {every: 500, keep: 1}
threads: 1
data:
  window: {image_size: 48, frames: 2, horizon: 4}
  batch_size: 32
  clip_windows: 1
  validation_windows: 128
model:
  network:
    text: {class_path: Words}
    vision: {class_path: Convolutional}
    qformer: {queries: 2, layers: 1, heads: 4, mlp_ratio: 2}
    trunk: {width: 64, layers: 1, heads: 4, hidden: 128, attention_dropout: 0.0}
    head: {class_path: Diffusion, init_args: {prediction: action, learned_tokens: true}}
  optimizer: {lr: 3.0e-3, warmup_steps: 100, decay_steps: 2000}
  augmentation: {enabled: false}
  compile: false
