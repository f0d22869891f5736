# Gymnasium's Pendulum, for diffsac and consac. Change task.name for another task with box spaces.
algorithm: diffsac
task: {name: Pendulum-v1}
network: {hidden: [128, 128]}
experience: {environments: 4, warmup_steps: 400, updates_per_step: 1, batch_size: 128}
learning: {lr: 1.0e-3, gamma: 0.98, tau: 0.02, actor_every: 2, initial_alpha: 0.2}
evaluation: {every: 1000}
trainer: {max_steps: 8000}
threads: 1
