"""Commands that are several runs and evaluations, put together."""
