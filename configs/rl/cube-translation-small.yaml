# The built-in cube with translation goals in the real bin, on a small cloud and small networks: minutes on a CPU.
task: {name: bin, object: cube, goal: translation, object_points: 32, background_points: 8}
network:
  encoder: {width: 24, ratios: [0.3, 0.33], radii: [0.3, 0.8], neighbours: 6, batch_norm: false, flow_scale: 15, offsets: true}
  hidden: [64, 64]
  denoiser_activation: relu
experience: {warmup_steps: 1000, motion_noise: 0.15, updates_per_step: 0.5}
learning:
  lr: 2.0e-3
  saturation_penalty: 0.01
  gamma: 0.6
  tau: 0.05
  actor_every: 2
  contact_temperature: 0.004
  smoothing_std: 0.05
  initial_alpha: 0.002
evaluation: {every: 1000}
trainer: {pretraining_steps: 1500, max_steps: 8000}
threads: 1
