# The paper's task with the cube and translation goals. It needs --objects, a checkout of HACMan.
# The networks and hyperparameters are the defaults, which are the paper's.
task: {name: bin, object: rubiks_cube_077_rubiks_cube_M, goal: translation, start: stable}
trainer: {max_steps: 150000}
