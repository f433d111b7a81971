"""Training: `train.py` wires a run, `loop.py` fits it, and each objective has a file."""
