"""Every private PyTorch name that the package relies on. tests/test_torch_private.py fails when one moves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree, checkpoint

Function = TypeVar("Function", bound=Callable[..., Any])
Position = tuple[int | None, int | None, int | None, int | None]  # first line, last line, first column, last column

mode_count = torch._C._len_torch_function_stack
mode_at = torch._C._get_function_stack_at
without_modes = torch._C.DisableTorchFunction
maxima = torch._foreach_max  # of many tensors, in a few launches
native = torch._C._nn  # what torch.nn.functional calls, and what the compiler shows a mode in its place
tree_leaves = _pytree.tree_leaves
LossModule = nn.modules.loss._Loss
NormWithStatistics = nn.modules.batchnorm._NormBase
BatchNorm = nn.modules.batchnorm._BatchNorm  # of any rank, lazy or synchronized; no instance norm

# Attributes under which PyTorch's wrappers (torch.compile, checkpoint_wrapper) hold the module that they wrap.
WRAPPED_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")


def own_tensor(module: nn.Module, name: str) -> Tensor | None:
    """The parameter or buffer `name` of this very module, without running a parametrization."""
    parameters = module._parameters
    return parameters[name] if name in parameters else module._buffers.get(name)


MODULE_CALL = nn.Module._call_impl.__code__


def is_stateless_leaf(module: nn.Module) -> bool:
    return not (module._modules or module._parameters or module._buffers)


def has_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__name__", "") != "_forward_unimplemented"


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def backward_pass() -> int:
    """The number of the running backward pass, or -1."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return backward_pass() != -1


def is_sharded(tensor: Tensor) -> bool:
    # Importing DTensor is slow, and no tensor can be one before somebody has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def has_sharded_parts(model: nn.Module) -> bool:
    """Also while FSDP has gathered their parameters, which then look like any others."""
    is_possible = torch.distributed.is_available() and torch.distributed.is_initialized()
    return is_possible and any("_is_fsdp_managed_module" in vars(module) for module in model.modules())


def dispatched_as(function: Any) -> list[Any]:
    """What a mode sees when `function` is called: a custom op shows up as one of its overloads."""
    if isinstance(function, torch.library.CustomOpDef):
        return [function._opoverload, function._opoverload.overloadpacket]
    if isinstance(function, torch._ops.OpOverloadPacket):
        return [function, *(getattr(function, name) for name in function.overloads())]
    return [function]


def is_higher_order(function: Any) -> bool:
    return isinstance(function, torch._ops.HigherOrderOperator)


def follow_moves(module: nn.Module, replacement: Callable[..., nn.Module] | None) -> None:
    """Route `module.to()`, `.cuda()` and the like through `replacement`, or stop doing so."""
    if replacement is None:
        module.__dict__.pop("_apply", None)
    else:
        module.__dict__["_apply"] = replacement


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
    return type(module)._apply(module, convert, *args, **kwargs)


def add_load_hook(module: nn.Module, hook: Callable[..., None]) -> torch.utils.hooks.RemovableHandle:
    # The public variant passes the module by weak reference, which a deep copy leaves pointing at the original.
    return module._register_load_state_dict_pre_hook(hook)


def on_checkpoint(rebind: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Pass every function that activation checkpointing will run again through `rebind`, before its first run."""
    reentrant_forward = checkpoint.CheckpointFunction.forward
    frame_init = checkpoint._CheckpointFrame.__init__

    def forward(context: Any, function: Callable[..., Any], *args: Any) -> Any:
        again = rebind(function)
        result = reentrant_forward(context, function, *args)
        context.run_function = again
        return result

    def init(frame: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        frame_init(frame, rebind(function), *args, **kwargs)

    checkpoint.CheckpointFunction.forward = staticmethod(forward)  # type: ignore[method-assign,assignment]
    checkpoint._CheckpointFrame.__init__ = init  # type: ignore[method-assign,assignment]


def compile_time(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def only_inlined(function: Function) -> Function:
    """Let the compiler trace `function` as part of its caller, but never compile it, or what it calls, alone."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def traced_frames() -> Iterator[tuple[CodeType, Position]]:
    """The stack of the code that the compiler is tracing, innermost first."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frame: Any = InstructionTranslator.current_tx().output.current_tx
    while frame is not None:
        yield frame.f_code, frame.current_instruction.positions or (None, None, None, None)
        frame = getattr(frame, "parent", None)


def compiler_dispatches() -> set[Any] | None:
    """The functions that the compiler shows to modes, fewer than eager does. None while it is not loaded."""
    module = sys.modules.get("torch._dynamo.variables.torch")
    return None if module is None else module.get_overridable_functions()


def traced_calls() -> Iterator[tuple[Any, str]]:
    """Each function that the compiler has traced so far and that returns floats, with the stack that called it."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    for node in InstructionTranslator.current_tx().output.graph.nodes:
        value = node.meta.get("example_value")
        if node.op.startswith("call_") and isinstance(value, Tensor) and value.is_floating_point():
            yield (
                getattr(Tensor, node.target, None) if isinstance(node.target, str) else node.target,
                node.stack_trace or "",
            )


def leave_graph(reason: str) -> None:
    """Make the compiler run the calling code eagerly; under fullgraph=True it raises with `reason`."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=reason)


def eager() -> AbstractContextManager[Any]:
    """Run compiled modules and functions as plain Python."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
copy_all = torch._foreach_copy_
norms = torch._foreach_norm
will_reach = torch._C._will_engine_execute_node  # whether the running backward pass gets to this autograd node


def version(tensor: Tensor) -> int:
    """How often the tensor has been written in place. Inference tensors keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
storage_address = torch._C._data_address  # type: ignore[attr-defined]  # unlike `data_ptr`, it leaves the mark on


@compile_time
def is_exporting() -> bool:
    """The compiler of torch 2.11 takes `torch.compiler.is_exporting()` to be true, whatever it compiles for."""
    return torch.compiler.is_exporting()


def mark(tensor: Tensor) -> bool:
    """Make the tensor's memory copy-on-write, with nobody to share it. False if it is not PyTorch's own.

    Whatever next asks for a pointer to write through, by any alias, takes the mark off again, and nothing is copied.
    """
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def references(tensor: Tensor) -> tuple[int, ...]:
    """All counts of who can reach a strided tensor's memory, Python's first. Others' memory is not resizable."""
    storage, base = tensor.untyped_storage(), tensor._base
    memory = storage.resizable(), sys.getrefcount(storage), torch._C._storage_Use_Count(storage._cdata)
    own = sys.getrefcount(tensor), tensor._use_count()  # type: ignore[attr-defined]
    return own + memory if base is None else (*own, *memory, sys.getrefcount(base), base._use_count())  # type: ignore[attr-defined]


def saving_is_hooked() -> bool:
    """Whether what autograd saves goes through hooks, as under activation checkpointing or offloading."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # type: ignore[attr-defined]


def is_batched(gradient: Tensor) -> bool:
    """Whether it stands for many gradients at once, as in a vectorized Jacobian."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(gradient) or functorch.is_batchedtensor(gradient)


def is_stored(tensor: Tensor) -> bool:
    """Whether a kernel may work on the tensor's memory: it has some, and nothing traces or transforms the ops."""
    return not (
        tensor.layout is not torch.strided
        or tensor.is_nested
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python wrapper that serves torch.func. Only for tensors that are `is_stored`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[attr-defined,misc]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The dictionary in which the module keeps its parameters."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def quantized_decomposed() -> Any:
    """The namespace of ExecuTorch's quantize and dequantize ops, which this import registers."""
    import torch.ao.quantization.fx._decomposed

    return torch.ops.quantized_decomposed


def is_sharding_op(function: Any) -> bool:
    """Whether this is one of the ops with which FSDP gathers parameters."""
    return str(getattr(function, "_qualified_op_name", None) or getattr(function, "_name", "")).startswith("fsdp::")


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules
