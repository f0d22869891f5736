# Overlay, for --init_from: trains low-rank adapters, the head and any new input's layers. Needs the `lora` extra.
model:
  lora: {rank: 32}
  recompute: true
  optimizer: {lr: 5.0e-4, backbone_scale: 1.0}
