"""The `miniswen` command, and the shells in which it runs what the model asks for."""
