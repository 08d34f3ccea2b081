"""Observers: from the values that a tensor takes to its scale and zero point. See `docs/reference.md`."""

from __future__ import annotations

from qat.config.schema import OBSERVERS, Spec
from qat.errors import ConfigError
from qat.observers.base import Observer
from qat.observers.histogram import HistogramObserver, PercentileObserver
from qat.observers.minmax import FixedObserver, MinMaxObserver, MovingAverageMinMaxObserver, PerChannelMinMaxObserver
from qat.observers.search import MSEObserver

__all__ = [
    "FixedObserver",
    "HistogramObserver",
    "MSEObserver",
    "MinMaxObserver",
    "MovingAverageMinMaxObserver",
    "Observer",
    "PerChannelMinMaxObserver",
    "PercentileObserver",
    "from_spec",
    "register",
]

_CLASSES: dict[str, type[Observer]] = {
    "minmax": MinMaxObserver,
    "moving_average": MovingAverageMinMaxObserver,
    "histogram": HistogramObserver,
    "histogram_average": MovingAverageMinMaxObserver,  # a prepared model calibrates it with a histogram
    "percentile": PercentileObserver,
    "mse": MSEObserver,
}


def register(name: str, observer: type[Observer]) -> None:
    """Let configs name an `Observer` subclass of your own."""
    name = name.lower()  # configs ignore case
    if name in _CLASSES:
        raise ConfigError(f"An observer named {name!r} is already registered. Choose another name.")
    if not (isinstance(observer, type) and issubclass(observer, Observer)):
        raise ConfigError(f"{observer!r} is not a subclass of qat.observers.Observer.")
    _CLASSES[name] = observer
    OBSERVERS.add(name)


def from_spec(spec: Spec) -> Observer:
    """A new observer of the kind that `spec` names, or a `FixedObserver` if it gives a scale."""
    if spec.scale is not None:
        return FixedObserver.from_spec(spec)
    if spec.observer not in _CLASSES:
        raise ConfigError(f"observer is {spec.observer!r}; choose from {', '.join(_CLASSES)}, or register your own.")
    return _CLASSES[spec.observer].from_spec(spec)
