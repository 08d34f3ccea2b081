"""Fails when a private PyTorch name that we rely on has moved."""

import ast
import inspect

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from qat import torch_private


def test_every_name_that_the_file_spells_exists():
    import torch._dynamo  # noqa: F401

    tree = ast.parse(inspect.getsource(torch_private))
    names = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    rooted = [name for name in names if name.split(".")[0] in ("torch", "nn", "checkpoint") and "(" not in name]
    assert len(rooted) > 20
    for name in rooted:
        eval(name, vars(torch_private))


def test_modes_and_modules():
    with TorchFunctionMode() as mode:
        top = torch_private.mode_at(torch_private.mode_count() - 1)
    assert top is mode
    norm = nn.BatchNorm1d(2)
    assert torch_private.own_tensor(norm, "running_mean") is norm.running_mean
    assert [torch_private.is_stateless_leaf(module) for module in (nn.ReLU(), norm)] == [True, False]
    assert [torch_private.has_forward(module) for module in (norm, nn.ModuleList())] == [True, False]
    assert dict(torch.compile(norm).named_children()).keys() <= set(torch_private.WRAPPED_ATTRIBUTES)


def test_the_backward_pass_is_recognized():
    seen = []
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(torch_private.in_backward()))
    x.sum().backward()
    assert (seen, torch_private.in_backward()) == ([True], False)


def test_the_compiler_shows_its_frames_and_calls():
    seen = {}

    @torch_private.compile_time
    def look():
        seen["frames"] = [code.co_name for code, _ in torch_private.traced_frames()]
        seen["calls"] = [function for function, _ in torch_private.traced_calls()]
        return 1

    def inner(x):
        return torch.sin(x) * look()

    torch.compile(lambda x: inner(x), backend="eager", fullgraph=True)(torch.ones(2))
    assert seen == {"frames": ["inner", "<lambda>"], "calls": [torch.sin]}
    assert torch.sin in torch_private.compiler_dispatches()


def test_hooks_on_saved_tensors_are_recognized():
    with torch.autograd.graph.save_on_cpu():
        assert torch_private.saving_is_hooked()
    assert not torch_private.saving_is_hooked()
