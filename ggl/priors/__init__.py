"""Frozen diffusion models: loading them, their codecs and prompts, and LoRA."""
