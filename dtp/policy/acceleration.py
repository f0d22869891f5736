"""Makes a trained network fast to call: CUDA graphs on a GPU, prepacked matrices on a CPU."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from dtp.model import Prefix, Trunk

GRAPHS_KEPT = 8


class Graphed:
    """Replays a function of CUDA tensors as one graph, recorded once for each set of input shapes."""

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self._recorded = functools.lru_cache(GRAPHS_KEPT)(self._record)

    def __call__(self, *inputs: Tensor) -> Tensor:
        with torch.cuda.device(self._device):
            graph, buffers, output = self._recorded(tuple((tensor.shape, tensor.dtype) for tensor in inputs))
            for buffer, tensor in zip(buffers, inputs, strict=True):
                buffer.copy_(tensor, non_blocking=True)
            graph.replay()
            return output.clone()

    def _record(
        self, kinds: tuple[tuple[torch.Size, torch.dtype], ...]
    ) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        buffers = [torch.ones(shape, dtype=dtype, device=self._device) for shape, dtype in kinds]
        # Compilation and the libraries' lazy set-up must be over before recording, and happen on a side stream.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._function(*buffers)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = self._function(*buffers)
        return graph, buffers, output


class PreparedLinear(nn.Module):
    """A linear layer that also holds its matrix in the form in which the device multiplies it.

    Otherwise every call would repack it for oneDNN, or convert it to bfloat16. With the dozen rows of a denoising step
    that is most of the work. With gradients on, or without autocast on a GPU, it is a plain linear layer.
    """

    _bias: Tensor | None

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        weight, bias = self.weight.detach(), None if self.bias is None else self.bias.detach()
        if weight.is_cpu:
            self.prepared_weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, None), bias
        else:
            self.prepared_weight, self._bias = weight.bfloat16(), None if bias is None else bias.bfloat16()

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.is_cpu and not torch.is_grad_enabled():
            return torch.ops.mkldnn._linear_pointwise(inputs, self.prepared_weight, self._bias, "none", [], "")
        if inputs.is_cuda and torch.is_autocast_enabled():
            return nn.functional.linear(inputs, self.prepared_weight, self._bias)
        return nn.functional.linear(inputs, self.weight, self.bias)


def prepare_linears(module: nn.Module, device: torch.device, *, half: bool) -> None:
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (half or (device.type == "cpu" and has_onednn)):
        return
    for name, child in module.named_children():
        if type(child) is nn.Linear and child.weight.numel() >= 256 * 256:
            setattr(module, name, PreparedLinear(child))
        else:
            prepare_linears(child, device, half=half)


def fuse_continuation(trunk: Trunk) -> None:
    """Makes a prepared trunk on a GPU continue few rows with `kernels`."""
    from dtp.policy import kernels

    plain = trunk.continuation

    def continuation(prefix: Prefix, branches: int, length: int) -> Callable[[Tensor], Tensor]:
        if torch.is_autocast_enabled() and len(prefix.valid) * branches * length <= kernels.MAX_ROWS:
            return kernels.continuation(trunk, prefix, branches, length)
        return plain(prefix, branches, length)

    if kernels.fits(trunk):
        trunk.continuation = continuation  # type: ignore[method-assign]
