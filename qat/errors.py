"""Errors and warnings for mistakes that a user can mend."""


class QatError(RuntimeError):
    """Something that the user can mend. The message names the cause and the way out."""


class ConfigError(QatError, ValueError):
    """A configuration that cannot work."""


class QatWarning(UserWarning):
    """The run goes on, but not quite as it was asked to."""
