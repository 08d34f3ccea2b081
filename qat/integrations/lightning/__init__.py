"""The Lightning callback. All use of Lightning's internals is in this package."""
