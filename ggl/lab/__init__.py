"""The diffusion lab: generating, illusions, and small priors trained from scratch."""
