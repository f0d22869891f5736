# The task of the paper's ablation of the denoising steps. It needs --objects, a checkout of HACMan.
task: {name: bin, object: hammer_048_hammer_M, goal: 6d, start: stable}
trainer: {max_steps: 150000}
