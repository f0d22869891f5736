"""Plain `nn.Module`s: the point encoder, the motion heads, and the agent that joins them."""

import warnings

# Both come from torch-geometric: one from code that is not used here, and one that recommends a compiled extension.
warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
warnings.filterwarnings("ignore", ".*can be accelerated via the 'torch-scatter' package")
