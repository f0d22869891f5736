"""CALVIN's own evaluation functions, read from the checkout. Their modules import pyhash and CALVIN's whole agent."""

import ast
import contextlib
import os
import pickle
import sys
import time

import numpy as np

from dtp.evaluation.calvin.chains import official_chain
from dtp.evaluation.calvin.environment import build_environment


class OfficialLoop:
    """To be run in a child process."""

    def __init__(self, checkout):
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        sys.path.insert(0, str(checkout.root / "calvin_env"))
        from calvin_env.envs.tasks import Tasks

        source = (checkout.root / "calvin_models/calvin_agent/evaluation/evaluate_policy.py").read_text()
        (function,) = [node for node in ast.parse(source).body if getattr(node, "name", "") == "rollout"]
        names = {"EP_LEN": 360, "collect_plan": lambda *_: None}
        exec(compile(ast.Module([function], []), "evaluate_policy.py", "exec"), names)
        self.rollout, self.checkout, self.oracle = names["rollout"], checkout, Tasks(checkout.task_definitions)

    def play(self, env, model, index):
        """The number of tasks solved."""
        chain, sentences = official_chain(index), self.checkout.evaluation_instructions
        env.reset(robot_obs=chain.robot, scene_obs=np.concatenate([chain.fixtures, *chain.blocks]))
        for solved, task in enumerate(chain.tasks):
            if not self.rollout(env, model, self.oracle, task, {task: [sentences[task]]}, {}, False):
                return solved
        return len(chain.tasks)

    @contextlib.contextmanager
    def environment(self, egl):
        env = build_environment(self.checkout, "D", egl=egl)
        yield env
        env.close()
        env.cid = -1

    def replay(self, index, actions):
        """In a fresh environment. Returns the tasks solved, the actions left over, and the last observation."""
        model = _Replayer(actions)
        with self.environment(egl=False) as env:
            env.cameras = []
            solved, last = self.play(env, model, index), env.get_obs()
        return solved, len(model.left), np.concatenate([last["robot_obs"], last["scene_obs"]])

    def time(self, make_model, chains):
        """The seconds and the steps of CALVIN's loop, which renders both cameras at every step."""
        model = pickle.loads(make_model)()
        with self.environment(egl=True) as env:
            env.get_obs()
            start = time.perf_counter()
            for index in chains:
                model.chain, model.task = index, -1
                self.play(env, model, index)
            return time.perf_counter() - start, model.steps


class _Replayer:
    def __init__(self, actions):
        self.left = list(actions)

    def reset(self):
        pass

    def step(self, observation, instruction):
        return self.left.pop(0)
