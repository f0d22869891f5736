from rl_finetune.cli import run

run()
