"""Score editors on a test set, and report the results."""
