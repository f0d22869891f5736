# The paper's task with the cube and 6D goals. It needs --objects, a checkout of HACMan.
# The networks and hyperparameters are the defaults, which are the paper's.
task: {name: bin, object: rubiks_cube_077_rubiks_cube_M, goal: 6d, start: stable}
trainer: {max_steps: 150000}
