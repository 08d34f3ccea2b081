"""The kernels' division against IEEE's, quotient for quotient."""

import pytest
import torch
import triton
import triton.language as tl

from qat.backends.triton.arithmetic import divide
from tests.backends.oracle import DEVICE

BLOCK = tl.constexpr(1024 if DEVICE == "cuda" else 2**16)


@triton.jit
def quotients(x_ptr, scale_ptr, out_ptr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + index, divide(tl.load(x_ptr + index), tl.load(scale_ptr)))


def with_significands(bits):
    return (bits.int() | 0x3F800000).view(torch.float32).to(DEVICE)


@pytest.mark.parametrize("exponent", [0, -20, -61, -120, -140, 101, 126])
def test_quotients_are_correctly_rounded(exponent):
    """A GPU tries every significand of the dividend. The divisors include the hard ones, of nearly all ones."""
    on_gpu = DEVICE == "cuda"
    x = with_significands(torch.arange(2**23) if on_gpu else torch.randint(2**23, (2**16,)))
    divisors = torch.cat([torch.tensor([0, 1, 2**23 - 1, 2**23 - 2]), torch.randint(2**23, (2000 if on_gpu else 4,))])
    x, scales = ((t.double() * 2.0**exponent).float() for t in (x, with_significands(divisors)))
    out, wrong = torch.empty_like(x), 0
    for scale in scales:
        quotients[(len(x) // BLOCK.value,)](x, scale.clone(), out)
        wrong += (out != x / scale).sum()
    assert wrong == 0
