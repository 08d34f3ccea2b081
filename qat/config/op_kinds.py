"""The kinds of op that rules and targets name, and what the planner knows of each."""

# Their output lies on the grid of their input.
KEEPS_GRID = frozenset({"relu", "max_pool"})
BINARY = frozenset({"add", "sub", "mul", "div"})
ACTIVATIONS = frozenset(
    {"relu", "relu6", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus"}
    | {"hardswish", "hardsigmoid", "sigmoid", "tanh"}
)
# They turn masked scores into ordinary values.
ABSORBS_MASK = frozenset({"softmax", "sigmoid", "tanh", "exp", "relu", "max_pool", "attention"})

BUILT_IN = frozenset(
    {"conv", "conv_transpose", "linear", "embedding", "rnn", "matmul", "attention", "multi_head_attention"}
    | {"experts", "router"}  # of a mixture
    | {
        "pow",
        "cat",
        "avg_pool",
        "mean",
        "sum",
        "norm",
        "interpolate",
        "clamp",
        "prelu",
        "glu",
        "softmax",
        "log_softmax",
    }
    | {"exp", "log", "sqrt", "rsqrt", "abs", "neg", "sin", "cos", "erf"}
    | {"batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm", "normalize"}
    | KEEPS_GRID
    | BINARY
    | ACTIVATIONS
)
# `qat.register_op` adds to these.
OP_KINDS = set(BUILT_IN)
