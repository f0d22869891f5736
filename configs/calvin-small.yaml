# A small policy for `dtp collect calvin`'s demonstrations, which trains on a CPU. Only CLIP's text tower is pretrained.
trainer: {max_steps: 9000, val_check_interval: 1500, gradient_clip_val: 1.0}
checkpoints: {every: 1500}
threads: 1
data:
  window: {image_size: 96, state: true, frames: 1, horizon: 10}
  batch_size: 64
  clip_windows: 1
  workers: 1
model:
  execute: 10
  network:
    text: {class_path: ClipText, init_args: {pretrained: timm/vit_base_patch32_clip_224.openai, width: 512, heads: 8}}
    vision: {class_path: Convolutional, init_args: {regions: 12}}
    qformer: {queries: 2, layers: 2, heads: 4, mlp_ratio: 2}
    trunk: {width: 96, layers: 2, heads: 4, hidden: 192, attention_dropout: 0.0}
    head: {class_path: Diffusion, init_args: {prediction: action, learned_tokens: true, draws: 1, steps: 4}}
  optimizer: {lr: 2.0e-3, warmup_steps: 200, decay_steps: 9000}
  augmentation: {enabled: false}
  compile: false
