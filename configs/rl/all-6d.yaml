# The paper's task with the 32 training objects and 6D goals. It needs --objects, a checkout of HACMan.
# The networks and hyperparameters are the defaults, which are the paper's.
task: {name: bin, split: train_thick, goal: 6d, start: stable}
trainer: {max_steps: 200000}
