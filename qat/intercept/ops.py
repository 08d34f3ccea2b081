"""The op table: which PyTorch functions are sites, and what their operands mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.intercept import layouts
from qat.intercept.dataflow import Layout, Role
from qat.torch_private import compile_time, dispatched_as, is_higher_order, native

Args = Sequence[Any]
Kwargs = dict[str, Any]


@dataclass(frozen=True)
class Op:
    kind: str
    names: tuple[str, ...] = ("input", "other")  # the leading parameters, in order
    roles: tuple[Role, ...] = ("data",)  # of the tensor operands, in order; the last one repeats
    layout: Callable[[int, list[Tensor], Args, Kwargs], Layout] = layouts.rows  # of the weight in a slot
    outputs: int = 1  # how many of the results are quantized
    in_place: bool = False

    def role(self, slot: int, operand: Tensor) -> Role:
        if operand.layout != torch.strided:
            return "other"  # sparse, as a graph's adjacency matrix is
        if self.kind == "rnn" and slot >= len(self.roles):
            if slot == 1 and operand.ndim == 3:
                return "state"
            return "weight" if operand.ndim == 2 else "other"  # states, weights and biases, in lists of any length
        return self.roles[min(slot, len(self.roles) - 1)]

    def argument(self, name: str, args: Args, kwargs: Kwargs, default: Any = None) -> Any:
        position = self.names.index(name)
        return args[position] if position < len(args) else kwargs.get(name, default)

    def operands(self, args: Args, kwargs: Kwargs) -> list[Tensor]:
        """The tensors of a call, in the signature's order whether they came by position or by name."""
        found = []
        for value in [*args, *[kwargs[name] for name in self.names if name in kwargs]] if kwargs else args:
            if isinstance(value, Tensor):
                found.append(value)
            elif isinstance(value, (list, tuple)):
                found.extend([item for item in value if isinstance(item, Tensor)])
        return found

    def with_operands(self, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> tuple[list[Any], Kwargs]:
        """The same call with other tensors: the inverse of `operands`."""
        rest = operands[::-1]
        args = [_refill(value, rest) for value in args]
        if rest:
            kwargs = {**kwargs, **{name: _refill(kwargs[name], rest) for name in self.names if name in kwargs}}
        return args, kwargs

    def writes_in_place(self, args: Args, kwargs: Kwargs) -> bool:
        return self.in_place or ("inplace" in self.names and bool(self.argument("inplace", args, kwargs)))


def _refill(value: Any, rest: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        return rest.pop()
    if isinstance(value, (list, tuple)) and any(isinstance(item, Tensor) for item in value):
        return [rest.pop() if isinstance(item, Tensor) else item for item in value]
    return value


OPS: list[Op] = []
INDEX: dict[Any, int] = {}


NESTED_GRAPH = -1


@compile_time
def traced_index(function: Any) -> int | None:
    """`INDEX.get` for the compiler, which cannot hash every kind of function."""
    return NESTED_GRAPH if is_higher_order(function) else INDEX.get(function)


def add_op(op: Op, functions: Sequence[Any]) -> None:
    OPS.append(op)
    for function in functions:
        for alias in dispatched_as(function):
            INDEX[alias] = len(OPS) - 1


def spellings(names: str) -> list[Any]:
    """Every function, method and operator of these names."""
    spaces = (torch, F, Tensor, native, torch.special, torch.linalg)
    found = [getattr(space, name, None) for name in names.split() for space in spaces]
    return [function for function in found if callable(function)]


def _define(kind: str, functions: str = "", names: str = "input other", roles: str = "data", **options: Any) -> None:
    plain = (functions or kind).split()
    in_place = [f"__i{name[2:]}" if name.startswith("__") else f"{name}_" for name in plain]
    for variants, writes in ((plain, False), (in_place, True)):
        op = Op(kind, tuple(names.split()), tuple(roles.split()), in_place=writes, **options)  # type: ignore[arg-type]
        add_op(op, spellings(" ".join(variants)))


def _ranks(*names: str) -> str:
    return " ".join(f"{name}{rank}d" for name in names for rank in (1, 2, 3))


_LAYER = {"names": "input weight bias", "roles": "data weight bias"}
_define("conv", _ranks("conv"), **_LAYER)
_define("conv_transpose", _ranks("conv_transpose"), layout=layouts.transposed_conv, **_LAYER)
_define("linear", "linear", **_LAYER)
_define("linear", "addmm", "input mat1 mat2", "bias factor factor", layout=layouts.matrix_product)
_define(
    "embedding", "embedding", "input weight padding_idx max_norm norm_type scale_grad_by_freq sparse", "other weight"
)
_define(
    "embedding",
    "embedding_bag",
    "input weight offsets max_norm norm_type scale_grad_by_freq mode sparse per_sample_weights",
    "other weight other",
)
_define("rnn", "lstm gru rnn_tanh rnn_relu", "input hx", outputs=2)
_define("rnn", "lstm_cell", "input hx", "data data other")
_define("rnn", "gru_cell rnn_tanh_cell rnn_relu_cell", "input hx", "data data")
_define("matmul", "matmul __matmul__ mm bmm mv", "input other mat2 vec", "factor", layout=layouts.matrix_product)
_define("matmul", "baddbmm", "input batch1 batch2", "mask factor factor", layout=layouts.matrix_product)
_define("matmul", "einsum", "equation", "factor", layout=layouts.einsum)
_define("matmul", "_grouped_mm grouped_mm", "input mat2", "factor factor other", layout=layouts.experts)
_define("attention", "scaled_dot_product_attention", "query key value attn_mask", "data data data mask")

_define("add", "add __add__ __radd__")
_define("sub", "sub subtract rsub __sub__ __rsub__")
_define("mul", "mul multiply __mul__ __rmul__")
_define("mul", "addcmul", "input tensor1 tensor2")
_define("add", "lerp", "input end weight")
_define("norm", "norm vector_norm var std")
_define("interpolate", "grid_sample", "input grid", "data other")
_define("div", "div divide true_divide reciprocal __truediv__ __rtruediv__ __rdiv__")
_define("pow", "pow square __pow__ __rpow__", "input exponent")
_define("cat", "cat concat concatenate stack hstack vstack", "tensors")
_define("avg_pool", _ranks("avg_pool", "adaptive_avg_pool"))
_define("max_pool", _ranks("max_pool", "adaptive_max_pool"))
_define("max_pool", " ".join(f"{name}_with_indices" for name in _ranks("max_pool", "adaptive_max_pool").split()))
_define("clamp", "clamp clip clamp_min clamp_max", "input min max")
_define("hardtanh", names="input min_val max_val inplace")
_define("leaky_relu", names="input negative_slope inplace")
_define("elu", "elu celu", "input alpha inplace")
_define("elu", "selu", "input inplace")
_define("prelu", names="input weight")
_define("neg", "neg negative __neg__")
_define("abs", "abs absolute __abs__")
for _kind in ("relu", "relu6", "silu", "mish", "hardswish", "hardsigmoid"):
    _define(_kind, names="input inplace")
for _kind in "mean sum interpolate gelu glu softplus sigmoid tanh softmax log_softmax normalize".split():  # noqa: SIM905
    _define(_kind)
for _kind in ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "erf"):
    _define(_kind)
for _kind in ("layer_norm", "group_norm", "rms_norm"):
    _define(_kind, names="input shape weight bias", roles="data other")
_define("instance_norm", names="input running_mean running_var weight bias", roles="data other")

BATCH_NORM = Op(
    "batch_norm",
    ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"),
    ("data", "other"),
)
add_op(BATCH_NORM, [F.batch_norm])

# One opaque function that holds several sites; attention.py takes it apart.
MULTI_HEAD = Op("multi_head_attention")
add_op(MULTI_HEAD, [F.multi_head_attention_forward])

# The kinds that no user has registered.

# These select or rearrange values of their first operand, and compute none.
VIEWS = frozenset(
    spellings("""
    view view_as reshape reshape_as flatten unflatten ravel squeeze squeeze_ unsqueeze unsqueeze_ permute transpose
    transpose_ t swapaxes swapdims movedim moveaxis contiguous clone detach detach_ requires_grad_ __get__ __deepcopy__
    to type type_as float half bfloat16 double cpu cuda expand expand_as broadcast_to repeat repeat_interleave tile
    __getitem__ select narrow index_select gather take_along_dim masked_select split split_with_sizes tensor_split
    chunk unbind unfold as_strided diagonal flip roll rot90 tril triu pixel_shuffle pixel_unshuffle channel_shuffle
    dropout dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout amax amin topk sort
    view_as_real view_as_complex real imag
    _pack_padded_sequence _pad_packed_sequence
    """)
)
# These give a view of each operand.
BROADCASTS = frozenset(spellings("broadcast_tensors meshgrid"))
# These mix values of several operands, or constants, and compute none either.
MOVES = frozenset(
    spellings("""
    where masked_fill masked_fill_ masked_scatter masked_scatter_ __setitem__ copy_ fill_ zero_ index_put index_put_
    index_copy index_copy_ index_fill index_fill_ scatter scatter_ pad max min maximum minimum
    """)
)
# These read only the shape and type of their operand.
FACTORIES = frozenset(
    spellings("""
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like
    new new_empty new_zeros new_ones new_full new_tensor
    """)
)


def pole(op: Op, function_name: str, args: Args, kwargs: Kwargs) -> int | None:
    """The slot in which a zero makes the op's result or its gradient infinite, if there is one."""
    if op.kind in ("log", "sqrt", "rsqrt") or function_name.startswith(("reciprocal", "__rdiv", "__rtruediv")):
        return 0
    if op.kind == "div":
        return len(op.operands(args, kwargs)) - 1 if isinstance(op.argument("other", args, kwargs), Tensor) else None
    if op.kind == "pow" and function_name != "__rpow__" and isinstance(op.argument("input", args, kwargs), Tensor):
        exponent = op.argument("exponent", args, kwargs, 2)
        return 0 if isinstance(exponent, Tensor) or exponent.real < 1 else None
    return None


def is_loss(function_name: str) -> bool:
    return function_name.endswith("_loss") or "cross_entropy" in function_name or function_name == "kl_div"
