"""The schedule of a run, free of any trainer. An adapter describes its trainer as a `Loop`, and calls `Phases`."""
