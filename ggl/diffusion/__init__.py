"""Diffusion maths. Nothing here knows a network or a file."""
