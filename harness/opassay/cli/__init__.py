"""The command line: one module per command. Nothing heavy is imported until a command runs."""
