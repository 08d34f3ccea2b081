"""A backward pass may zero its gradient in place only where nobody can see that."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from qat import torch_private
from qat.backends import fused, ownership
from tests.backends.oracle import DEVICE
from tests.backends.test_fused import new_ranges


def clamped(device=DEVICE):
    """A leaf, and its quantized values, none of which passes a gradient."""
    x = torch.full((50,), 99.0, device=device, requires_grad=True)
    return x, fused.activation(fused.kernels_for(x), x, new_ranges(1, device), 0)


HOLDERS = {
    "itself": (lambda grad: grad, lambda held: held),
    "an alias": (lambda grad: grad.detach(), lambda held: held),
    "a slice": (lambda grad: grad[:9], lambda held: held),
    "its base": (lambda grad: grad if grad._base is None else grad._base, lambda held: held),
    "its storage": (lambda grad: grad.untyped_storage(), lambda held: torch.empty(0, device=DEVICE).set_(held)),
    "a capsule": (torch.to_dlpack, torch.from_dlpack),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("view", [False, True])
def test_a_gradient_that_a_hook_keeps_is_left_alone(holder, view):
    (hold, read), held = HOLDERS[holder], []
    x, y = clamped()
    y.register_hook(lambda grad: held.append(hold(grad)))
    ((y.view(5, 10) if view else y) * 2).sum().backward()
    assert not x.grad.any()
    assert (read(held[0]) == 2).all()


@pytest.mark.parametrize("other_first", [False, True])
def test_a_gradient_that_has_another_reader_is_left_alone(other_first):
    other = torch.ones(50, device=DEVICE, requires_grad=True)
    early, (x, y) = other * 3, clamped()
    ((y + (other * 3 if other_first else early)) * 2).sum().backward(retain_graph=True)
    assert (other.grad == 6).all()

    given = torch.ones_like(x)
    y.backward(given, retain_graph=True)
    assert given.all()
    assert (torch.autograd.grad((y * 2).sum(), [y, x])[0] == 2).all()
    assert not x.grad.any()


def test_a_gradient_in_memory_of_numpy_is_left_alone():
    (x, y), array = clamped("cpu"), torch.ones(50).numpy().copy()
    y.register_hook(lambda grad: torch.from_numpy(array))
    y.sum().backward()
    assert array.all()
    assert not x.grad.any()


def test_a_gradient_given_to_the_node_itself_is_left_alone():
    (_, y), given = clamped(), torch.ones(50, device=DEVICE)
    with torch.no_grad():
        assert not y.grad_fn.apply(given)[0].any()
    assert given.all()


@pytest.fixture
def uncounted():
    """As before a process's first backward pass."""
    ownership._unshared.cache_clear()
    yield
    ownership._unshared.cache_clear()


def is_masked_in_place(run=lambda function: function(), keep=False):
    (x, y), seen = clamped(), []
    y.register_hook(lambda grad: seen.append((grad.data_ptr(), grad if keep else None)))
    loss = (y * 2).sum()
    (grad,) = run(lambda: torch.autograd.grad(loss, x))
    assert not grad.any()
    return grad.data_ptr() == seen[0][0]


def compiled(function):
    """While a compiled function runs, Python makes all its calls in another way, which holds more references."""
    with ThreadPoolExecutor(1) as pool:  # the compiler watches this thread, and must not trace `function`
        wait = torch_private.only_inlined(lambda: torch_private.leave_graph("") or pool.submit(function).result())
        return torch.compile(lambda: wait(), backend="eager")()


@pytest.mark.parametrize("compiled_first", [False, True])
def test_counts_do_not_carry_over_from_a_compiled_function(uncounted, compiled_first):
    if compiled_first:
        is_masked_in_place(compiled)
    assert not is_masked_in_place(keep=True)
    assert is_masked_in_place()
    assert not is_masked_in_place(compiled, keep=True)


def test_a_process_that_can_start_no_thread_copies(uncounted, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert not is_masked_in_place()
