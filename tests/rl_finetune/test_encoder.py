import copy
import itertools

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from datamodules.errors import InputError
from rl_finetune.envs.bin import BinEnv
from rl_finetune.networks.agent import as_tensors
from rl_finetune.networks.config import EncoderConfig
from rl_finetune.networks.encoder import PointEncoder
from rl_finetune.networks.geometry import Geometry
from rl_finetune.observations import CloudFormat
from tests.rl_finetune.plain import PlainEncoder, RawClouds

PAPER = EncoderConfig()


def has_no_tie(record):
    """For a point's third nearest centre, which two searches may break differently."""
    points, gaps = record["positions"].astype(float), []
    for chosen in (record["fine_centres"], record["coarse_centres"]):
        distances = np.sort(cdist(points, points[chosen], "sqeuclidean"))
        gaps.append((distances[:, 3] - distances[:, 2]).min())
        points = points[chosen]
    return min(gaps) > 0


@pytest.fixture(scope="module")
def fields(cube):
    env = BinEnv(bodies=cube)
    records = (CloudFormat(400, 400, PAPER).pack(env.reset(seed=seed)[0]) for seed in range(50))
    return as_tensors(np.stack(list(itertools.islice(filter(has_no_tie, records), 2))))


def in_double(geometry):
    """So that rounding cannot move a maximum to another neighbour, which would change the gradients."""
    return torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, geometry
    )


def learn_once(encoder, inputs):
    output = encoder(inputs, learning=True)
    (output * torch.linspace(-1, 1, output.numel()).view_as(output)).sum().backward()
    return output


def assert_same_state(first, second):
    for (name, ours), theirs in zip(first.named_parameters(), second.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-3, msg=name)
    for (name, ours), theirs in zip(first.named_buffers(), second.buffers(), strict=True):
        if "running" in name:
            torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


def test_the_encoder_has_the_published_number_of_parameters():
    assert sum(parameter.numel() for parameter in PointEncoder(PAPER).parameters()) == 1_381_952


def test_the_encoder_equals_one_of_torch_geometrics_layers(fields):
    torch.manual_seed(0)
    fast = PointEncoder(PAPER).double()
    plain, geometry, raw = (
        PlainEncoder(fast, PAPER),
        in_double(Geometry.of(fields, PAPER)),
        in_double(RawClouds.of(fields)),
    )
    assert geometry.fine.targets.bincount().max() == 64, "the cap on neighbours should be in play"

    torch.testing.assert_close(learn_once(fast, geometry), learn_once(plain, raw), rtol=1e-5, atol=1e-5)
    assert_same_state(fast, plain.mlps)
    with torch.no_grad():
        expected, at = plain(raw), torch.tensor([399, 7])
        torch.testing.assert_close(fast(geometry), expected, rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(fast(geometry, at=at)[:, 0], expected[[0, 1], at], rtol=1e-5, atol=1e-6)


def test_spare_edge_slots_change_no_output_gradient_or_statistic(fields):
    torch.manual_seed(0)
    exact = PointEncoder(EncoderConfig(width=16)).double()
    padded, slots = copy.deepcopy(exact), tuple((fields["edges"].sum(0) * 1.3).int().tolist())

    outputs = [
        learn_once(encoder, in_double(Geometry.of(fields, PAPER, each)))
        for encoder, each in ((exact, None), (padded, slots))
    ]

    torch.testing.assert_close(*outputs, rtol=1e-5, atol=1e-5)
    assert_same_state(exact, padded)


def test_a_record_counts_exactly_the_edges_that_a_batch_finds(fields):
    geometry = Geometry.of(fields, PAPER)
    assert fields["edges"].sum(0).tolist() == [len(geometry.fine.sources), len(geometry.coarse.sources)]


def test_a_record_holds_the_cloud_centred_and_scaled_and_the_flow_in_metres(cube):
    cloud, _ = BinEnv(bodies=cube).reset(seed=0)
    record, centred = CloudFormat(400, 400, PAPER).pack(cloud), cloud["points"] - cloud["points"].mean(0)

    np.testing.assert_allclose(record["positions"], centred / np.abs(centred).max(), atol=1 / 2000)
    np.testing.assert_allclose(record["flow"], cloud["flow"][:400], atol=2e-4)


def test_a_cloud_too_small_for_the_ratios_is_refused():
    with pytest.raises(InputError, match="at least 3 centres"):
        CloudFormat(16, 0, PAPER)
