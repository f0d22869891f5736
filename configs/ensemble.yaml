# Overlay: the policy predicts at every step, and averages the chunks that cover it.
model: {execute: 1, ensemble: 0.5}
