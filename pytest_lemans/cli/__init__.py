"""The `lemans` command. Each module parses, calls and prints."""
