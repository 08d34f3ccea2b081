"""A pure function from a dataflow and a config to a plan. It imports no tensor code."""
