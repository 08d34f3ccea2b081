"""Files for ExecuTorch: the program that its backends take, and what they make of it."""
