# The paper's second figure: 2, 5 and 10 steps on the hammer. It needs --objects, a checkout of HACMan.
tasks: [hammer-6d]
algorithms: [hybriddiff-td3, hybridcon-td3, diff-hysac, con-hysac]
vary: {network.denoising_steps: [2, 5, 10]}
