# The real network, small enough to learn the tabletop in about a minute on two cores, with nothing to download.
trainer: {max_steps: 2000, val_check_interval: 500, gradient_clip_val: 1.0}
checkpoints: {every: 500}
threads: 1 # A second thread gains little at this size. The other core loads data.
data:
  window: {cameras: [primary, wrist], image_size: 48, state: true, frames: 1, horizon: 2}
  batch_size: 64
  clip_windows: 1
  workers: 1
model:
  network:
    text: {class_path: Words}
    vision: {class_path: Convolutional}
    qformer: {queries: 2, layers: 2, heads: 4, mlp_ratio: 2}
    trunk: {width: 64, layers: 1, heads: 4, hidden: 128, attention_dropout: 0.0}
    head: {class_path: Diffusion, init_args: {prediction: action, learned_tokens: true, draws: 2, steps: 4}}
  optimizer: {lr: 3.0e-3, warmup_steps: 100, decay_steps: 2000}
  augmentation: {enabled: false}
  compile: false
