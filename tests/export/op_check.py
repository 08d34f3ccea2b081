"""Exports the cases of `op_cases`, and compares each file, in its runtime, with the model."""

import re
import warnings
from unittest.mock import patch

import torch

import qat
from qat.export import load_runner
from qat.export.executorch import tosa
from qat.export.failures import explained
from tests.export.op_cases import MIXES, Bundle

ROUTES = {
    "onnx": "onnx",
    "openvino": "onnx",
    "qualcomm": "onnx",
    "tensorrt": "onnx",
    "xnnpack": "pte",
    "arm": "pte",
    "litert": "tflite",
    "mediatek": "pt2",
}
MATCHES, AT_PREPARE, AT_EXPORT, WRONG = "matches", "named at prepare", "refused by name at export", "WRONG"
_QUICK = ["activation.observer=moving_average", "methods.correct_bias=false"]
TOLERANCE = 0.04  # of the distance from the model, over the output's size; 8 bits round by about 0.01


def _prepared(cases, target, mix):
    """The calibrated model, its batches, and for each case that `prepare` has named, what it said."""
    model = Bundle(cases).eval()
    batches = [model.batch() for _ in range(2)]
    config = qat.get_config({"base": "a8w8", "rules": MIXES[mix]}, target=target, overrides=_QUICK)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        qat.prepare(model, config, batches[0])
    text = "\n".join(str(warning.message) for warning in said if "cannot lower" in str(warning.message))
    return model, batches, {int(index): line for line, index in re.findall(r"(branches\.(\d+)\..*)", text)}


def _errors(model, batches, target, folder):
    path = folder / f"ops.{ROUTES[target]}"
    qat.calibrate(model, batches)
    emulators, original = [], tosa.runner  # Arm's file needs an NPU
    with patch.object(tosa, "runner", lambda *args: emulators.append(original(*args)) or emulators[-1]):
        qat.export(model, path, batches[0], verify=False)
    with explained("It fails"):
        outputs = (emulators[0] if emulators else load_runner(path))(*batches[1])
    with torch.no_grad():
        pairs = zip(outputs, model(*batches[1]), strict=True)
    return [float((theirs - ours).norm() / ours.norm()) for theirs, ours in pairs]


def judge(cases, target, mix, folder):
    """For each case: itself, a verdict, and the detail. A bundle that fails is taken apart."""
    if target == "tensorrt" and mix == "four_bits":
        return []  # the config is refused
    with warnings.catch_warnings(action="ignore"):
        model, batches, named = _prepared(cases, target, mix)
        if named:
            rest = [case for index, case in enumerate(cases) if index not in named]
            refused = [(cases[index], AT_PREPARE, line) for index, line in named.items()]
            return refused + (judge(rest, target, mix, folder) if rest else [])
        try:
            errors = _errors(model, batches, target, folder)
        except qat.QatError as error:
            layer = re.search(r"first layer at fault is branches\.(\d+)\.", str(error))
            if layer or len(cases) == 1:
                index = int(layer[1]) if layer else 0
                rest = [*cases[:index], *cases[index + 1 :]]
                found = (cases[index], AT_EXPORT if layer else WRONG, " ".join(str(error).split()))
                return [found, *(judge(rest, target, mix, folder) if rest else [])]
            errors = None
    if errors is None:
        half = len(cases) // 2
        return judge(cases[:half], target, mix, folder) + judge(cases[half:], target, mix, folder)
    return [
        (case, MATCHES if error <= TOLERANCE else WRONG, f"{error:.1%} off")
        for case, error in zip(cases, errors, strict=True)
    ]
