"""The Hydra app behind `qat-train`. Its interface is the command line and the files in `conf/`."""
