"""Files for runtimes, which compute what the model computes in eval mode."""

from qat.export.api import Exported, check_format, export, load_runner
from qat.export.verification import Verification

__all__ = ["Exported", "Verification", "check_format", "export", "load_runner"]
