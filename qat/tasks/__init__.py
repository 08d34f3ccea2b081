"""The built-in models and data that the files in `conf/` name."""
