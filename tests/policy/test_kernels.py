"""The Triton kernels against the trunk. As a program, this runs them on the CPU, for Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from dtp.model import Trunk, TrunkConfig

CASES = [(1, 1, 12, 141), (2, 1, 17, 300), (1, 2, 3, 5)]


def both_outputs(device, batch, branches, length, earlier):
    from dtp.policy import kernels

    torch.manual_seed(0)
    trunk = Trunk(TrunkConfig(width=64, layers=2, heads=2, hidden=128)).eval().requires_grad_(False).to(device)
    for module in trunk.modules():
        if isinstance(module, torch.nn.Linear):
            module.prepared_weight = module.weight.to(torch.bfloat16 if device == "cuda" else torch.float32)
        elif isinstance(module, torch.nn.RMSNorm):
            module.weight.uniform_(0.5, 1.5)
    valid, tokens = torch.rand(batch, earlier) < 0.7, torch.randn(batch, branches, length, 64).to(device)
    assert kernels.fits(trunk)
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        prefix = trunk.read(torch.randn(batch, earlier, 64).to(device), valid.to(device))
        runs = kernels.continuation(trunk, prefix, branches, length), trunk.continuation(prefix, branches, length)
        return [run(tokens) for run in runs]


def test_the_kernels_compute_the_trunks_continuation():
    pytest.importorskip("triton")
    subprocess.run([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True, timeout=200)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_they_do_so_on_a_gpu_in_bfloat16():
    for case in CASES:
        torch.testing.assert_close(*both_outputs("cuda", *case), atol=0.05, rtol=0.02)


if __name__ == "__main__":
    for case in CASES:
        torch.testing.assert_close(*both_outputs("cpu", *case), atol=1e-4, rtol=1e-4)
