"""Fused operations, each beside its plain PyTorch definition."""
