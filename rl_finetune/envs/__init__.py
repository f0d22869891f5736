"""The tasks. Importing this registers `dtp/Bin-v0` and `dtp/Simple-v0` with Gymnasium."""

import gymnasium

from rl_finetune.envs.config import TaskConfig

__all__ = ["TaskConfig"]

gymnasium.register("dtp/Bin-v0", "rl_finetune.envs.bin:BinEnv")
gymnasium.register("dtp/Simple-v0", "rl_finetune.envs.simple:SimpleEnv")
