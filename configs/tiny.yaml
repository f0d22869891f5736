# The real network, made small: trains on any shards in under a minute on a CPU, with nothing to download.
trainer: {max_steps: 900, val_check_interval: 300, gradient_clip_val: 1.0}
checkpoints: {every: 300}
data:
  window: {image_size: 64, horizon: 7}
  batch_size: 64
  clip_windows: 2
model:
  network:
    text: {class_path: Words}
    vision: {class_path: Convolutional, init_args: {stride: 8, regions: 32}}
    qformer: {queries: 2, layers: 1, heads: 4, mlp_ratio: 2}
    trunk: {width: 64, layers: 1, heads: 4, hidden: 128, attention_dropout: 0.0}
    head: {class_path: Diffusion, init_args: {prediction: action, learned_tokens: true, draws: 2}}
  optimizer: {lr: 6.0e-3, warmup_steps: 20, decay_steps: 900}
  augmentation: {enabled: false}
  compile: false
