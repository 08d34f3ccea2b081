"""A small model for each function of the op table, with each of its options, in one, two and three dimensions.

A function that has no entry in `CALLS` is called with one tensor, so a new op is tested without a line here.
"""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from qat.config import op_kinds
from qat.intercept import ops

CHANNELS = 4
SHAPES = {1: (2, CHANNELS, 7), 2: (2, CHANNELS, 7, 6), 3: (2, CHANNELS, 3, 5, 4)}

_CONV = [
    "kernel_size=3",
    "kernel_size=2, stride=2, bias=False",
    "kernel_size=2, dilation=2, padding=1",
    "kernel_size=3, padding=1, groups=2",
    "kernel_size=3, padding=1, groups=4",
]
_PADDED = ["kernel_size=2, padding='same'", "kernel_size=3, padding='valid'"]
_PADDED += [f"kernel_size=3, padding=1, padding_mode='{mode}'" for mode in ("reflect", "replicate", "circular")]
_POOL = ["2", "2, ceil_mode=True", "3, 2, 1", "3, 1, 1", "3, 2, 1, ceil_mode=True"]
_BINARY = ["f(x, y)", "f(x, 1.5)", "f(x, p(4, *ones))", "f(x, y[:, :1])"]
_RECURRENT = ["batch_first=True", "num_layers=2, bias=False", "bidirectional=True"]

# In these, `f` is the function, `x` and `y` are results of layers, `p` makes a parameter, `n` counts the dimensions,
# and `m` makes a module from the name of its class, with n in place of the N.
CALLS = {
    "conv": [f"m('ConvNd', 4, 4, {options})(x)" for options in _CONV + _PADDED]
    + [f"F.{clip}(m('BatchNormNd', 4)(m('ConvNd', 4, 4, 3, padding=1)(x)))" for clip in ("relu", "relu6")],
    "conv_transpose": [
        f"m('ConvTransposeNd', 4, 4, {options})(x)" for options in [*_CONV, "3, stride=2, padding=1, output_padding=1"]
    ],
    "linear": ["f(x, p(5, x.shape[-1]), p(5))", "f(x, p(5, x.shape[-1]))"],
    "addmm": [f"f(p(5), x.flatten(0, -2), p(x.shape[-1], 5){more})" for more in ("", ", beta=0.5, alpha=2")],
    "embedding": ["m('Embedding', 9, 6)(ids)", "m('Embedding', 9, 6, padding_idx=0)(ids)"],
    "embedding_bag": [f"m('EmbeddingBag', 9, 6, mode='{mode}')(ids)" for mode in ("sum", "mean", "max")],
    "lstm": [f"m('LSTM', 4, 3, {options})(rows)[0]" for options in _RECURRENT],
    "gru": [f"m('GRU', 4, 3, {options})(rows)[0]" for options in _RECURRENT],
    "rnn_tanh": ["m('RNN', 4, 3)(rows)[0]"],
    "rnn_relu": ["m('RNN', 4, 3, nonlinearity='relu')(rows)[0]"],
    "lstm_cell": ["m('LSTMCell', 4, 3)(rows[0])[0]"],
    "gru_cell": ["m('GRUCell', 4, 3)(rows[0])"],
    "rnn_tanh_cell": ["m('RNNCell', 4, 3)(rows[0])"],
    "rnn_relu_cell": ["m('RNNCell', 4, 3, nonlinearity='relu')(rows[0])"],
    "matmul": ["f(x, y.transpose(-1, -2))", "f(x, p(x.shape[-1], 5))"],
    "mm": ["f(x.flatten(1), y.flatten(1).t())"],
    "bmm": ["f(rows, y.flatten(2))"],
    "mv": ["f(x.flatten(0, -2), p(x.shape[-1]))"],
    "baddbmm": ["f(p(1, 1, 4), x.flatten(2), y.flatten(2).transpose(1, 2), alpha=0.5)"],
    "einsum": ["f('bc...,bd...->bcd', x, y)", "f('bc...,dc->bd...', x, p(4, 4))"],
    "scaled_dot_product_attention": [
        f"f(*[z.flatten(2).unsqueeze(1) for z in (x, y, x)]{more})"
        for more in ("", ", is_causal=True", ", scale=0.1", ", ids[:, None, None, :4] > 2")
    ],
    "multi_head_attention_forward": ["m('MultiheadAttention', 4, 2, batch_first=True)(rows, rows, rows)[0]"],
    "add": [*_BINARY, "f(x, y, alpha=2)", "F.relu(f(x, y))", "f(x, dead)"],
    "sub": [*_BINARY, "f(x, y, alpha=2)"],
    "rsub": ["f(x, 1.5)"],
    "mul": [*_BINARY, "f(x, -2)", "f(x, dead) + y"],
    "addcmul": ["f(x, x, y)", "f(x, x, y, value=0.5)"],
    "lerp": ["f(x, y, 0.3)"],
    "norm": ["f(x, dim=1)", "f(x, p=1, dim=-1, keepdim=True)"],
    "vector_norm": ["f(x, dim=1)"],
    "var": ["f(x, 1)", "f(x, -1, correction=0, keepdim=True)"],
    "std": ["f(x, 1)"],
    "grid_sample": ["f(x, p(2, *[3] * n, n).tanh(), align_corners=False)"],
    "div": ["f(x, positive)", "f(x, 1.5)", "f(x, p(4, *ones).abs() + 1)"],
    "pow": ["f(x, 2)", "f(x, 3)", "f(positive, 0.5)"],
    "cat": ["f([x, y], 1)", "f([x, y, x], -1)", "f([x, y], 0)", "f([x, dead], 1)", "f([x, p(*x.shape)], 1)"],
    "stack": ["f([x, y], 1).flatten(1, 2)"],
    "hstack": ["f([x, y])"],
    "vstack": ["f([x, y])"],
    "avg_pool": [f"f(x, {options})" for options in [*_POOL, "3, 2, 1, count_include_pad=False"]]
    + ["f(x, 2, **({'divisor_override': 3} if n > 1 else {}))"],
    "max_pool": [f"f(x, {options})" for options in [*_POOL, "2, 1, dilation=2"]],
    "max_pool_with_indices": ["f(x, 2)[0]"],
    "adaptive_avg_pool": ["f(x, 1)", "f(x, 2)"],
    "adaptive_max_pool": ["f(x, 1)", "f(x, 2)"],
    "adaptive_max_pool_with_indices": ["f(x, 1)[0]"],
    "clamp": ["f(x, -0.3, 0.5)", "f(x, min=0.1)"],
    "clamp_min": ["f(x, -0.3)"],
    "clamp_max": ["f(x, 0.3)"],
    "hardtanh": ["f(x)", "f(x, -0.2, 0.4)"],
    "leaky_relu": ["f(x)", "f(x, 0.3)"],
    "elu": ["f(x)", "f(x, 0.5)"],
    "prelu": ["f(x, p(4))", "f(x, p(1))"],
    "mean": ["f(x, 1)", "f(x, list(range(2, x.ndim)))", "f(x, -1, keepdim=True)"],
    "sum": ["f(x, 1)", "f(x, -1, keepdim=True)"],
    "interpolate": [
        "f(x, scale_factor=2)",
        "f(x, size=5)",
        "f(x, scale_factor=2, mode='nearest-exact')",
        *(
            f"f(x, {size}, mode=('', 'bi', 'tri')[n - 1] + 'linear', align_corners={corners})"
            for size, corners in (("scale_factor=2", False), ("size=9", True))
        ),
    ],
    "gelu": ["f(x)", "f(x, approximate='tanh')"],
    "glu": ["f(x, 1)"],
    "softplus": ["f(x)", "f(x, beta=2, threshold=1)"],
    "softmax": ["f(x, -1)", "f(x, 1)"],
    "log_softmax": ["f(x, -1)", "f(x, 1)"],
    "normalize": ["f(x)", "f(x + 0.5, p=1, dim=-1)"],
    **{name: ["f(positive)"] for name in ("log", "sqrt", "rsqrt", "reciprocal")},
    "layer_norm": ["f(x, x.shape[1:])", "f(rows, [4], p(4) + 1, p(4))"],
    "group_norm": ["f(x, 2, p(4) + 1, p(4))"],
    "rms_norm": ["f(rows, [4], p(4) + 1, 1e-5)"],
    "instance_norm": ["f(x)", "f(x, weight=p(4) + 1, bias=p(4))"],
    "batch_norm": ["m('BatchNormNd', 4)(F.relu(x))", "m('BatchNormNd', 4, affine=False)(F.relu(x))"],
}
_SYNONYMS = {"subtract", "multiply", "divide", "true_divide", "concat", "concatenate", "clip", "negative", "absolute"}
_ON_GPU_ONLY = {"grouped_mm"}

# How the rules treat the layers around the op, and the op itself.
MIXES = {
    "plain": [],
    "own_range": [{"match": "*.x", "output_activation": {"observer": "minmax"}}],
    "float_before": [{"match": "*.x", "skip": True}],
    "float_op": [{"match": "*.op", "skip": True}],
    "four_bits": [{"match": ["*.op", "*.last"], "weight": {"bits": 4}}],
}


class Case(NamedTuple):
    kind: str
    function: Callable
    call: str
    dimensions: int

    @property
    def name(self):
        return f"{_name_of(self.function)}: {self.call}, {self.dimensions}-D"


def _name_of(function):
    return function.__name__.removeprefix("linalg_").removeprefix("special_")


def _functions():
    """One spelling of each function in the op table, with its kind."""
    found = {}
    for function, index in ops.INDEX.items():
        op, name = ops.OPS[index], _name_of(function)
        public = getattr(F, name, None) or getattr(torch, name, None) or getattr(torch.linalg, name, None)
        is_other_spelling = op.in_place or name.startswith("_") or name in _SYNONYMS or public is None
        if op.kind in op_kinds.BUILT_IN and not is_other_spelling and name not in _ON_GPU_ONLY:
            found[name] = op.kind, torch.norm if name == "norm" else public
    return found


def cases(every_rank=True):
    """Without `every_rank`, a function that is not made for one number of dimensions gets each in turn."""
    turns = itertools.cycle([2, 1, 2, 3])
    for name, (kind, function) in _functions().items():
        fixed = re.search(r"(\d)d", name)
        for call in CALLS.get(re.sub(r"\dd", "", name), ["f(x)"]):
            choices = [int(fixed[1])] if fixed else [1, 2, 3] if re.search(r"\b[xy]\b|positive", call) else [1]
            if not every_rank and len(choices) > 1 and name not in ("batch_norm", "interpolate", "grid_sample"):
                choices = [next(turns)]
            yield from (Case(kind, function, call, n) for n in choices if (name, n) != ("grid_sample", 1))


class _Op(nn.Module):
    """Makes its parameters and modules in its first call."""

    def __init__(self, case):
        super().__init__()
        self.case, self.parts, self.tensors = case, nn.ModuleList(), nn.ParameterList()
        self.code = compile(case.call, f"<{case.call}>", "eval")

    def forward(self, **values):
        n, modules, tensors = self.case.dimensions, iter(list(self.parts)), iter(list(self.tensors))

        def m(name, *args, **kwargs):
            module = next(modules, None)
            if module is None:
                self.parts.append(module := getattr(nn, name.replace("Nd", f"{n}d"))(*args, **kwargs).eval())
                for statistic in module.buffers():
                    statistic += torch.rand(statistic.shape).to(statistic.dtype)
            return module

        def p(*shape):
            tensor = next(tensors, None)
            if tensor is None:
                self.tensors.append(tensor := nn.Parameter(torch.randn(shape) / 2))
            return tensor

        return eval(self.code, {"F": F, "f": self.case.function, "m": m, "p": p, "n": n, "ones": [1] * n, **values})


class _Pointwise(nn.Module):
    """A convolution where every runtime has one, and otherwise a linear layer."""

    def __init__(self, x):
        super().__init__()
        conv = {3: nn.Conv1d, 4: nn.Conv2d}.get(x.ndim)
        self.layer = conv(x.shape[1], CHANNELS, 1) if conv else nn.Linear(x.shape[-1], x.shape[-1])
        self.layer.weight.data[0] = 0  # a dead channel, as pruning leaves

    def forward(self, x):
        return self.layer(x)


class _Branch(nn.Module):
    """The op between layers, where a target would run it in integers."""

    def __init__(self, case, x, ids):
        super().__init__()
        self.reads = set(re.findall(r"\b(?:x|y|dead|rows|positive)\b", case.call))
        self.x, self.y, self.dead, self.positive = (_Pointwise(x) for _ in range(4))
        self.dead.layer.bias.data -= 100
        self.positive.layer.bias.data += 4
        self.op = _Op(case)
        self.last = _Pointwise(self.inner(x, ids))

    def inner(self, x, ids):
        values = {name: getattr(self, name)(x) for name in ("y", "positive") if name in self.reads}
        if self.reads & {"x", "rows"}:
            values["x"] = self.x(x)
        if "rows" in self.reads:
            values["rows"] = values["x"].flatten(2).transpose(1, 2)
        if "dead" in self.reads:
            values["dead"] = self.dead(x).relu()
        return self.op(ids=ids, **values)

    def forward(self, x, ids):
        return self.last(self.inner(x, ids))


class Bundle(nn.Module):
    """Several cases side by side, since an export of one takes nearly as long."""

    def __init__(self, chosen):
        super().__init__()
        self.dimensions = sorted({case.dimensions for case in chosen})
        self.slots = [self.dimensions.index(case.dimensions) for case in chosen]
        self.reads_ids = any("ids" in case.call for case in chosen)
        self.branches = nn.ModuleList()
        for case in chosen:
            torch.manual_seed(0)
            self.branches.append(_Branch(case, torch.randn(SHAPES[case.dimensions]), torch.randint(9, (2, 5))))

    def batch(self):
        ids = [torch.randint(9, (2, 5))] * self.reads_ids
        return (*(torch.randn(SHAPES[n]) for n in self.dimensions), *ids)

    def forward(self, *inputs):
        ids = inputs[-1] if self.reads_ids else None
        return [branch(inputs[slot], ids) for branch, slot in zip(self.branches, self.slots, strict=True)]
