"""Runs an `.onnx` file on Qualcomm's HTP: the NPU of a Snapdragon, or its emulator on x86-64."""

from __future__ import annotations

import platform
from pathlib import Path

from qat.export.onnx import runtime
from qat.export.onnx.runtime import onnxruntime
from qat.export.runner import Runner

_EMULATED_CHIP = {"htp_arch": "75", "soc_model": "57"}  # the Snapdragon 8 Gen 3


def load(path: Path) -> Runner:
    import onnxruntime_qnn as qnn

    def devices() -> list[onnxruntime.OrtEpDevice]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]

    if not devices():
        onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    is_emulated = platform.machine().lower() in ("x86_64", "amd64")
    options = runtime.options()
    options.log_severity_level = 2  # its warnings say which node it refuses
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    settings = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(devices(), {**settings, **(_EMULATED_CHIP if is_emulated else {})})
    name = f"Qualcomm's HTP{' emulator' if is_emulated else ''} (onnxruntime-qnn {qnn.__version__})"
    return runtime.runner_of(name, onnxruntime.InferenceSession(path, options))
