# Overlay: validation and the policy use a moving average of the weights.
model: {ema: 0.999}
