"""The path by which `conf/config.yaml`, and every config saved from it, names a part of the app."""

from qat.app.sweep_listener import SweepListener as SweepListener
