"""The Lightning callback. All use of Lightning's internals is in `private.py`."""
