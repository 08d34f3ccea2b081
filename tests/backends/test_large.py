"""More than 2^31 elements. Without a GPU only the tiles at each end run, so the rest is never touched."""

import pytest
import torch

import qat
from qat.backends import fused, quantize_dequantize
from qat.backends.triton import blockwise
from qat.backends.triton.launch import Kernel
from qat.config import Spec
from tests.backends.oracle import DEVICE, expect, same
from tests.backends.test_fused import new_ranges

ROWS, WIDTH = 2**19 + 2, 4096


@pytest.fixture
def x(monkeypatch):
    if DEVICE == "cpu":
        from triton.runtime.interpreter import interpreter_builder as builder

        def outer_programs(kernel, programs, *args):
            chosen = [*range(8), *range(programs - 8, programs)]
            with monkeypatch.context() as patch:
                patch.setattr(builder, "set_grid_dim", lambda *_: type(builder).set_grid_dim(builder, programs, 1, 1))
                patch.setattr(
                    builder, "set_grid_idx", lambda i, *_: type(builder).set_grid_idx(builder, chosen[i], 0, 0)
                )
                launch(kernel, len(chosen), *args)

        launch = Kernel.__call__
        monkeypatch.setattr(Kernel, "__call__", outer_programs)
    try:
        x = torch.empty(ROWS, WIDTH, dtype=torch.bfloat16, device=DEVICE)
    except RuntimeError:
        pytest.skip("cannot reserve 4 GiB")
    x[-1] = torch.randn(WIDTH) * 4
    with qat.set_backend("triton"):
        yield x


@pytest.mark.parametrize("scales", [(), (ROWS, 1)])
def test_blockwise(x, scales):
    scale, offset = torch.rand(scales, device=DEVICE) * 0.3 + 0.5, torch.ones((), device=DEVICE)
    expected = expect(x[-1], scale.flatten()[-1], offset, -8, 7)
    same(quantize_dequantize(x, scale, offset, -8, 7)[-1], expected.values)
    blocks = (1 if scales else ROWS, WIDTH)
    grad = blockwise.backward("quantize_dequantize", x, x, scale, offset, -8, 7, blocks, 0.0, "int", False, False)[0]
    same(grad[-1], x[-1].cpu() * expected.inside)


def test_fused(x):
    ranges, kernels = new_ranges(1, DEVICE), fused.kernels_for(x)
    y = fused.activation(kernels, x.requires_grad_(), ranges, 0)
    expected = expect(x[-1], ranges.scale, ranges.offset, -8, 7)
    same(y[-1], expected.values)
    (mask,) = y.grad_fn.saved_tensors
    same(torch.autograd.grad(y, x, x.detach())[0][-1], x[-1].cpu() * expected.inside)
    kernels.zero_masked(y, mask)
    same(y[-1], expected.values * expected.inside)

    y = fused.dynamic(kernels, x.detach(), Spec(-8, 7, "symmetric"), WIDTH)
    same(y[-1], expect(x[-1], x[-1].float().abs().max().cpu() / 7.5, torch.zeros(()), -8, 7).values)
