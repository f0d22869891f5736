# The paper's task with the 32 training objects and translation goals. It needs --objects, a checkout of HACMan.
# The networks and hyperparameters are the defaults, which are the paper's.
task: {name: bin, split: train_thick, goal: translation, start: stable}
trainer: {max_steps: 200000}
