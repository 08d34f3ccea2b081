"""How far a student's tensors are from its teacher's: the losses of distillation, and their gradients.

A position is one token, pixel or sample: the values along axis 1 of an image, and along the last axis of anything else.
Each loss is a mean over the positions that are `kept`, which is a mask with size 1 on that axis.
"""

from __future__ import annotations

import torch
from torch import Tensor

from qat.config.methods import Methods

_TINY = 1e-20


def axis(x: Tensor) -> int:
    return 1 if x.ndim > 3 else -1


def width(x: Tensor) -> int:
    return x.shape[axis(x)] if x.ndim > 1 else 1


def reached_by(gradient: Tensor) -> Tensor:
    """The positions that a loss depends on. It leaves out padding, and whatever only ignored labels read."""
    return gradient.ne(0).any(axis(gradient), keepdim=True) if gradient.ndim > 1 else gradient.ne(0)


def masked_by(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """The positions of `x` that `mask` keeps, or None if its axes are not their leading ones."""
    positions = x.shape if x.ndim == 1 else x.select(axis(x), 0).shape
    if mask is None or positions[: mask.ndim] != mask.shape:
        return None
    kept = mask.to(x.device).ne(0).view(*mask.shape, *[1] * (len(positions) - mask.ndim)).expand(positions)
    return kept if x.ndim == 1 else kept.unsqueeze(axis(x))


def _mean(values: Tensor, kept: Tensor | None) -> Tensor:
    if kept is None:
        return values.mean()
    return values.where(kept, 0).sum() / (kept.sum() * width(values)).clamp(min=1)


def over_positions(slopes: Tensor, kept: Tensor) -> Tensor:
    """From the gradient of each position's loss, that of their mean."""
    return slopes.where(kept, 0) / kept.sum().clamp(min=1)


def _has_classes(x: Tensor, switches: Methods) -> bool:
    return switches.distill_loss == "kl" and width(x) > 1


def output_loss(student: Tensor, teacher: Tensor, kept: Tensor | None, switches: Methods) -> Tensor:
    """The KL divergence times the temperature's square, or the mean squared error."""
    student, teacher = _floats(student, teacher, kept)
    if not _has_classes(student, switches):
        return _mean((student - teacher).nan_to_num(0, 0, 0).square(), kept)
    classes, temperature = axis(student), switches.distill_temperature
    own, theirs = ((x / temperature).log_softmax(classes) for x in (student, teacher))
    terms = theirs.exp() * (theirs - own).where(theirs.isfinite(), 0)  # a masked logit has no probability
    return _mean(terms.sum(classes, keepdim=True), kept) * temperature**2


def output_slopes(student: Tensor, teacher: Tensor, switches: Methods) -> Tensor:
    """The gradient of each position's `output_loss`."""
    student, teacher = student.detach().float(), teacher.float()
    if not _has_classes(student, switches):
        return (student - teacher).nan_to_num(0, 0, 0) * (2 / width(student))
    classes, temperature = axis(student), switches.distill_temperature
    return ((student / temperature).softmax(classes) - (teacher / temperature).softmax(classes)).nan_to_num(
        0
    ) * temperature


def block_loss(student: Tensor, teacher: Tensor, kept: Tensor | None) -> Tensor:
    """The squared error over the teacher's variance."""
    student, teacher = _floats(student, teacher, kept)
    return _mean((student - teacher).square(), kept) / _variance(teacher, kept)


def block_gradient(student: Tensor, teacher: Tensor, kept: Tensor) -> Tensor:
    student, teacher = student.float(), teacher.float()
    return over_positions(student - teacher, kept) * (2 / width(student) / _variance(teacher, kept))


def _variance(x: Tensor, kept: Tensor | None) -> Tensor:
    """Infinite for a constant, which gives nothing to match."""
    variance = _mean((x - _mean(x, kept)).square(), kept)
    return variance.where(variance > _TINY, torch.inf)


def _floats(student: Tensor, teacher: Tensor, kept: Tensor | None) -> tuple[Tensor, Tensor]:
    """What is left out may hold anything, and must give no NaN on the way back."""
    if kept is None:
        return student.float(), teacher.float()
    return student.float().where(kept, 0), teacher.float().where(kept, 0)
