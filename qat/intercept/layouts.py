"""Where the output channels of a weight lie, for each way of applying one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from qat.intercept.dataflow import Layout


def _layout(weight: Tensor, output_axis: int, input_axis: int) -> Layout:
    shape = tuple(weight.shape)
    if len(shape) < 2:
        return Layout(shape, shape, (), 0)
    return Layout(shape, shape, (output_axis % len(shape),), input_axis % len(shape))


def rows(slot: int, operands: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Layout:
    return _layout(operands[slot], 0, 1)


def transposed_conv(slot: int, operands: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Layout:
    groups = args[6] if len(args) > 6 else kwargs.get("groups", 1)
    if groups == 1:
        return _layout(operands[slot], 1, 0)
    inputs, *rest = operands[slot].shape
    return Layout((inputs, *rest), (groups, inputs // groups, *rest), (0, 2), 1)


def matrix_product(slot: int, operands: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Layout:
    is_right = slot == len(operands) - 1
    return _layout(operands[slot], -1, -2) if is_right else _layout(operands[slot], -2, -1)


def experts(slot: int, operands: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Layout:
    """A stack of right-hand matrices, each with channels of its own."""
    shape = tuple(operands[slot].shape)
    return Layout(shape, shape, (0, 2), 1) if len(shape) == 3 else _layout(operands[slot], -1, -2)


def stacked_rows(slot: int, operands: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Layout:
    """A stack of the weights of linear layers."""
    shape = tuple(operands[slot].shape)
    return Layout(shape, shape, (0, 1), 2)


def einsum(slot: int, operands: list[Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Layout:
    shape = tuple(operands[slot].shape)
    inputs, arrow, output = args[0].replace(" ", "").partition("->")
    terms = inputs.split(",")
    own = terms.pop(slot)
    own = own.replace("...", "." * (len(shape) - len(own) + 3))
    others = "".join(terms)
    kept = [letter != "." and (letter in output if arrow else letter not in others) for letter in own]
    output_axes = tuple(axis for axis, letter in enumerate(own) if kept[axis] and letter not in others)
    summed = [axis for axis, letter in enumerate(own) if letter != "." and not kept[axis]]
    return Layout(shape, shape, output_axes, summed[-1] if summed else 0)
