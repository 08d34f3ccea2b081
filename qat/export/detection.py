"""What a detector's post-processing needs in order to be traced."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor


@contextmanager
def traceable_nms() -> Iterator[None]:
    """torchvision's `batched_nms` branches on the number of boxes, which a file learns only when it runs."""
    with ExitStack() as stack:
        if (ops := sys.modules.get("torchvision.ops")) is not None:
            for module in (ops, ops.boxes):
                stack.enter_context(patch.object(module, "batched_nms", _batched_nms))
        yield


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Each class is moved to a region of its own. The parameters have torchvision's names."""
    from torchvision.ops import nms

    aten = torch.ops.aten  # qat would take the usual spellings for ops of the model that its plan lacks
    reach = aten.max(aten.cat([aten.abs(boxes.flatten()), boxes.new_ones(1)]))  # there may be no box
    return nms(aten.add(boxes, aten.mul(3 * idxs.unsqueeze(1), reach)), scores, iou_threshold)
