import pytest
import torch

from qat.backends.formats import Integers
from qat.methods import gptq


def problem(groups, width, outputs=3):
    x = torch.randn(groups, 256, 2) @ torch.randn(groups, 2, width) + 0.3 * torch.randn(groups, 256, width)
    curvature, weight = gptq.Curvature(x.mT @ x), torch.randn(groups, width, outputs)
    scale = torch.rand_like(weight) * 0.1 + 0.6
    return x, curvature, weight, gptq.Grid(Integers(-4, 3), curvature.ordered(scale), torch.zeros_like(scale)), scale


def one_at_a_time(weight, x, scale, damping=0.0):
    """Optimal brain surgeon, in float64: round a column, then solve for the best values of all that are left."""
    weight, gram = weight.double().clone(), x.double().T @ x.double()
    left = gram.diagonal().argsort(descending=True).tolist()
    gram += damping * gram.diagonal().mean() * torch.eye(len(gram))
    while left:
        column = left.pop(0)
        rounded = (weight[:, column] / scale[:, column]).round().clamp(-4, 3) * scale[:, column]
        error, weight[:, column] = weight[:, column] - rounded, rounded
        weight[:, left] += error[:, None] * torch.linalg.solve(gram[left][:, left], gram[left, column])
    return weight.float()


def output_errors(x, errors):
    return (x @ errors).square().sum(1, keepdim=True)


@pytest.mark.parametrize(("groups", "width"), [(1, 160), (3, 9)])
def test_the_codes_are_those_of_solving_anew_after_each_column(groups, width):
    x, curvature, weight, grid, scale = problem(groups, width)
    rounded, costs = gptq.round_in_turn(curvature.ordered(weight), grid, curvature)
    expected = torch.stack(list(map(one_at_a_time, weight.mT, x, scale.mT))).mT
    torch.testing.assert_close(curvature.unordered(rounded), expected)
    torch.testing.assert_close(costs, output_errors(x, weight - expected), rtol=1e-3, atol=0)


def test_after_the_descent_no_single_weight_has_a_better_code():
    x, curvature, weight, grid, scale = problem(2, 12)
    ordered = curvature.ordered(weight)
    rounded = curvature.unordered(gptq.descend(ordered, grid.nearest(ordered), grid, curvature, 64)[0])
    least = output_errors(x, weight - rounded)
    for index in range(12):
        for code in range(-4, 4):
            other = rounded.clone()
            other[:, index] = code * scale[:, index]
            assert (output_errors(x, weight - other) >= least * 0.999).all()


def test_the_curvature_solves_for_its_gram_matrix():
    _, curvature, weight, *_ = problem(2, 12)
    torch.testing.assert_close(curvature.gram @ curvature.solve(weight), weight, rtol=1e-3, atol=1e-3)
