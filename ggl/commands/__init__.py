"""One file a command. Each has `main(arguments)`, and none imports another."""
