# SimpleEnv with a small cloud and small networks: any hybrid algorithm, in a few minutes on a CPU.
task: {name: simple, object_points: 16, background_points: 2}
network:
  encoder: {width: 16, ratios: [0.33, 0.5], radii: [0.3, 0.8], neighbours: 3, batch_norm: false, flow_scale: 8, offsets: true}
  hidden: [64, 64]
  denoiser_activation: relu
experience:
  warmup_steps: 500
  motion_noise: 0.1
  updates_per_step: 0.25
  capacity: 2000 # Forgets the warm-up, whose cubes are metres away and would dominate the critic's error.
learning:
  lr: 3.0e-3
  decay_updates: 3400
  saturation_penalty: 0.1
  huber_error: 0.03
  gamma: 0.3
  tau: 0.05
  actor_every: 2
  contact_temperature: 0.03
  smoothing_std: 0.02
  target_entropy: -6
evaluation: {every: 2000}
trainer: {pretraining_steps: 1500, max_steps: 20000}
threads: 1
