"""Targets and losses worked out by hand, for two candidate points and networks that are set by hand."""

import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rl_finetune.algorithms import ALGORITHMS
from rl_finetune.module import ActorCritic
from rl_finetune.networks.agent import Agent
from rl_finetune.networks.config import NetworkConfig
from rl_finetune.observations import StateFormat
from rl_finetune.settings import LearningConfig
from rl_finetune.stepping import Batch, FixedShapeSteps, fields_of
from tests.rl_finetune.conftest import make_learner, random_transitions

HYBRIDS = [name for name, algorithm in ALGORITHMS.items() if algorithm.hybrid]


class Given(nn.Module):
    """An encoder whose input is already each point's feature."""

    def forward(self, features, *, learning=False, at=None):
        return features if at is None else features.take_along_dim(at[:, None, None], 1)


def set_linear(head, weights, bias):
    """Makes a head with one hidden unit linear, for inputs that keep that unit above zero."""
    head.first.weight.data, head.first.bias.data = torch.tensor([weights]), torch.tensor([10.0])
    head.last.weight.data, head.last.bias.data = torch.ones(1, 1), torch.tensor([bias - 10])


def by_hand(algorithm, value_range=None, **learning):
    """The motion is 0.5 online and -0.5 for the target actor. For a feature g and a motion a:

    online: Q1 = g + a - 1, Q2 = g + a - 1.5. Target: Q1 = g + a - 2, Q2 = g + a - 3.
    """
    agent = Agent(ALGORITHMS[algorithm], StateFormat(1), 1, NetworkConfig(hidden=(1,)))
    agent.actor.encoder = agent.critic.encoder = Given()
    config = LearningConfig(**{"gamma": 0.9, "contact_temperature": 0.1, "initial_alpha": 0.2} | learning)
    learner = ActorCritic(agent, config, value_range)
    for head, bias in zip([*agent.critic.heads, *learner.targets["critic"].heads], [-1, -1.5, -2, -3], strict=True):
        set_linear(head, [1.0, 1.0], float(bias))
    for actor, motion in [(agent.actor, 0.5)] + ([] if learner.soft else [(learner.targets["actor"], -0.5)]):
        actor.head.mlp.last.weight.data.zero_()
        actor.head.mlp.last.bias.data = torch.tensor([math.atanh(motion), 0.0][: 1 + learner.soft])
    learner.configure_optimizers()
    return learner


# The two points' features differ by 0.1 ln 3, so at a temperature of 0.1 their weights are 1/4 and 3/4.
GAP = 0.1 * math.log(3)
FEATURES = torch.tensor([[[0.0], [GAP]]] * 2)
BATCH = Batch(
    inputs=FEATURES,
    points=torch.tensor([0, 1]),
    motions=torch.tensor([[0.2], [-0.4]]),
    rewards=torch.tensor([-0.3, -0.02]),
    terminated=torch.tensor([False, True]),
    next_inputs=FEATURES + 0.25,
)
ENTROPY = -2 + 0.5 * math.log(2 * math.pi * math.e) + math.log(1 - 0.5**2)
CONTACT_ENTROPY = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(torch, "randn", torch.zeros)


def test_the_td3_target_takes_the_lower_target_head_at_the_target_actors_motion():
    value = 0.25 - 0.5 - 3 + 0.75 * GAP
    assert by_hand("hacman", smoothing_std=0).target(BATCH).tolist() == pytest.approx(
        [-0.3 + 0.9 * value, -0.02], abs=1e-5
    )


@pytest.mark.parametrize(("draw", "clip", "motion"), [(1.0, 0.5, -0.3), (9.0, 0.5, 0.0), (-9.0, 0.8, -1.0)])
def test_the_td3_targets_noise_is_clipped_and_so_is_its_motion(monkeypatch, draw, clip, motion):
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, draw))
    target = by_hand("hacman", smoothing_clip=clip).target(BATCH)
    assert target[0].item() == pytest.approx(-0.3 + 0.9 * (0.25 + motion - 3 + 0.75 * GAP), abs=1e-5)


@pytest.mark.parametrize("centred", [True, False])
def test_the_soft_target_adds_both_entropies_at_the_online_actors_motion(no_noise, centred):
    value = 0.25 + 0.5 - 3 + 0.75 * GAP + 0.2 * ENTROPY + 0.1 * CONTACT_ENTROPY
    if centred:
        value -= 0.2 * -1 + 0.1 * math.log(2)
    target = by_hand("hysac", centre_entropy=centred).target(BATCH)
    assert target.tolist() == pytest.approx([-0.3 + 0.9 * value, -0.02], abs=1e-5)


@pytest.mark.parametrize(("clamp", "expected"), [(True, [-20, 0]), (False, [-32.85, 0.5])])
def test_targets_are_clamped_to_the_tasks_range(clamp, expected):
    batch = BATCH._replace(rewards=torch.tensor([-30, 0.5]))
    target = by_hand("hacman", (-20, 0), smoothing_std=0, clamp_targets=clamp).target(batch)
    assert target.tolist() == pytest.approx(expected, abs=0.01)


def test_the_critic_loss_sums_both_heads_errors_at_the_poked_point():
    errors = [0.2 - 1 + 2, 0.2 - 1.5 + 2, GAP - 0.4 - 1 + 1, GAP - 0.4 - 1.5 + 1]
    loss = by_hand("hacman").critic_loss(BATCH, torch.tensor([-2.0, -1.0]))
    assert loss.item() == pytest.approx(sum(error**2 for error in errors) / 2, abs=1e-5)


def test_the_huber_loss_is_linear_beyond_its_threshold():
    losses = [2 * 0.8 * 1.2 - 0.8**2, 0.7**2, (GAP - 0.4) ** 2, (GAP - 0.9) ** 2]
    loss = by_hand("hacman", huber_error=0.8).critic_loss(BATCH, torch.tensor([-2.0, -1.0]))
    assert loss.item() == pytest.approx(sum(losses) / 2, abs=1e-5)


def test_the_td3_actor_loss_uses_the_first_head():
    assert by_hand("hacman").actor_loss(FEATURES)[0].item() == pytest.approx(-(0.5 - 1 + 0.75 * GAP), abs=1e-5)


def test_the_td3_actors_gradient_passes_through_the_points_weights():
    learner, motions = by_hand("hacman"), []
    learner.agent.actor.register_forward_hook(lambda module, inputs, drawn: motions.append(drawn.motion))

    (gradient,) = torch.autograd.grad(learner.actor_loss(FEATURES[:1])[0], motions)

    # The derivative of sum(p q) by q_i is p_i (1 + (q_i - sum(p q)) / beta).
    expected = [-0.25 * (1 - 0.75 * GAP / 0.1), -0.75 * (1 + 0.25 * GAP / 0.1)]
    assert gradient.flatten().tolist() == pytest.approx(expected, abs=1e-4)


def test_the_soft_actor_loss_uses_the_lower_head_and_both_entropies(no_noise):
    loss, entropy = by_hand("hysac").actor_loss(FEATURES)
    expected = -(0.5 - 1.5 + 0.75 * GAP + 0.2 * ENTROPY + 0.1 * CONTACT_ENTROPY)
    assert [loss.item(), entropy.item()] == pytest.approx([expected, ENTROPY], abs=1e-5)


def test_the_saturation_penalty_is_the_square_of_the_excess():
    learners = [by_hand("hacman", saturation_penalty=weight) for weight in (0, 0.5)]
    for learner in learners:
        learner.agent.actor.head.mlp.last.bias.data.fill_(-3)
    assert (learners[1].actor_loss(FEATURES)[0] - learners[0].actor_loss(FEATURES)[0]).item() == pytest.approx(2)


@pytest.mark.parametrize("wanted", [-3.0, 1.0])
def test_alpha_moves_the_entropy_towards_its_target(no_noise, wanted):
    learner = by_hand("hysac", target_entropy=wanted)
    learner.update(BATCH, with_actor=True)
    assert learner.log_alpha.grad.item() == pytest.approx(ENTROPY - wanted, abs=1e-5)
    assert (learner.alpha.item() > 0.2) == (wanted > ENTROPY)


def test_a_chains_inner_entropy_is_paid_for_but_steered_only_on_request(no_noise):
    learner, on_chain = make_learner("diff-hysac"), make_learner("diff-hysac", tune_on_chain=True)
    batch = Batch.of(fields_of(random_transitions()), learner.agent)
    (loss, final), (same_loss, whole) = learner.actor_loss(batch.inputs), on_chain.actor_loss(batch.inputs)
    learner.log_alpha.data += math.log(2)

    assert loss == same_loss
    assert 10.1 < whole - final < 13.5
    assert (loss - learner.actor_loss(batch.inputs)[0]).item() == pytest.approx(0.01 * whole.item(), abs=1e-5)


@pytest.mark.parametrize("algorithm", HYBRIDS)
def test_the_actor_and_the_targets_move_on_every_fourth_update(algorithm):
    learner, transitions = make_learner(algorithm, lr=0.01), random_transitions()
    start = {name: value.clone() for name, value in learner.state_dict().items()}

    def moved():
        changed = [name for name, value in learner.state_dict().items() if not torch.equal(value, start[name])]
        return {".".join(name.split(".")[:2]) for name in changed}

    learner.training_step([transitions] * 3)
    assert moved() == {"agent.critic"}
    learner.training_step([transitions])
    assert moved() == {
        "agent.critic",
        "agent.actor",
        "targets.critic",
        "log_alpha" if learner.soft else "targets.actor",
    }
    for name, value in learner.targets.state_dict().items():
        online = learner.agent.state_dict()[name]
        expected = start[f"targets.{name}"].lerp(online, 0.005) if name.endswith(("weight", "bias")) else online
        torch.testing.assert_close(value, expected)


@pytest.mark.parametrize(("updates", "lr"), [(0, 0.01), (50, 0.00525), (300, 0.0005)])
def test_the_learning_rate_decays_along_a_cosine(updates, lr):
    learner = make_learner("hacman", lr=0.01, decay_updates=100)
    learner.updates, bias = updates, learner.agent.critic.heads[0].last.bias
    before = bias.item()
    learner.training_step([random_transitions()])
    assert abs(bias.item() - before) == pytest.approx(lr, rel=1e-3), "Adam's first step is as long as the rate"


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls.append((str(function), [leaf.shape for leaf in tree_leaves(result) if torch.is_tensor(leaf)]))
        return result


@pytest.mark.parametrize("algorithm", ["hybridcon-td3", "diff-hysac"])
def test_the_gpus_update_has_fixed_shapes_and_never_reads_a_value(algorithm):
    learner, traces = make_learner(algorithm), []
    learner.mixed_precision = True

    class Traced(FixedShapeSteps):
        def _run(self, with_actor):
            with Trace() as trace:
                metrics = super()._run(with_actor)
            traces.append(trace.calls)
            return metrics

    steps = Traced(learner.update, learner.agent, torch.device("cpu"))
    steps.slots = (200, 80)
    batches = [random_transitions(seed=seed) for seed in range(3)]
    metrics = [steps(batch, True) for batch in batches]

    assert batches[1].observations["edges"].sum() != batches[2].observations["edges"].sum()
    assert traces[1] == traces[2]
    assert not [name for name, _ in traces[2] if "_local_scalar_dense" in name or "nonzero" in name]
    assert all(value.isfinite() and value.dtype == torch.float32 for value in metrics[2].values())


def test_the_slots_grow_and_fixed_shapes_give_the_eager_losses():
    eager, fixed = make_learner("diff-hysac", lr=1e-6), make_learner("diff-hysac", lr=1e-6)
    steps = FixedShapeSteps(fixed.update, fixed.agent, torch.device("cpu"))
    steps.slots = (5, 5)

    for seed in range(2):
        transitions = random_transitions(seed=seed)
        torch.manual_seed(seed)
        expected = eager.steps(transitions, True)
        torch.manual_seed(seed)
        torch.testing.assert_close(steps(transitions, True), expected, rtol=1e-3, atol=1e-4)
        assert (transitions.observations["edges"].sum(0) <= steps.slots).all()
