"""Lets PyTorch's own SyncBatchNorm run on CPUs. It lacks only five kernels there, and refuses CPUs in two places."""

import sys
from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn


def _axes(x):
    return [0, *range(2, x.ndim)]


def _spread(x, *per_channel):
    return [value.view(-1, *[1] * (x.ndim - 2)) for value in per_channel]


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x, _axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(x, means, inverses, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (inverses**-2 - eps + (means - mean) ** 2) / total
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, inverse, eps):
    weight, bias, mean, inverse = _spread(x, weight, bias, mean, inverse)
    return (x - mean) * inverse * weight + bias


def batch_norm_backward_reduce(grad, x, mean, inverse, weight, *needed):
    total, moment = grad.sum(_axes(x)), (grad * (x - _spread(x, mean)[0])).sum(_axes(x))
    return total, moment, moment * inverse, total.clone()


def batch_norm_backward_elemt(grad, x, mean, inverse, weight, total, moment, counts):
    mean, inverse, weight, total, moment = _spread(x, mean, inverse, weight, total, moment)
    return (grad - (total + (x - mean) * inverse**2 * moment) / counts.sum()) * inverse * weight


KERNELS = (
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
)


@contextmanager
def sync_batchnorm_on_cpu():
    real_name = torch._C._get_privateuse1_backend_name()

    def extra_device():
        return "cpu" if sys._getframe(1).f_code is nn.SyncBatchNorm.forward.__code__ else real_name

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(torch._C, "_get_privateuse1_backend_name", extra_device),
        mock.patch.object(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle"),
    ):
        for kernel in KERNELS:
            library.impl(kernel.__name__, kernel, "CPU")
        yield
