"""Frozen, differentiable classifiers, from images in [0, 1] to logits."""
