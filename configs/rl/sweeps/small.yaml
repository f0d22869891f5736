# Four algorithms on the built-in cube: minutes a run on a CPU.
tasks: [cube-translation-small]
algorithms: [hacman, hysac, diff-hysac, con-hysac]
