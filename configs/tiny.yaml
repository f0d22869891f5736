# The real network, made small: trains on any shards in seconds on a CPU, with nothing to download.
trainer: {max_steps: 600, val_check_interval: 200, gradient_clip_val: 1.0}
checkpoints: {every: 200}
data:
  window: {image_size: 32, horizon: 7}
  batch_size: 32
model:
  network:
    text: {class_path: Words}
    vision: {class_path: Convolutional}
    qformer: {queries: 2, layers: 1, heads: 4, mlp_ratio: 2}
    trunk: {width: 64, layers: 2, heads: 4, hidden: 128, attention_dropout: 0.0}
    head: {class_path: Diffusion, init_args: {prediction: action}}
  optimizer: {lr: 5.0e-3, warmup_steps: 20, decay_steps: 600}
  augmentation: {enabled: false}
