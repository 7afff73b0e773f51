"""What keeps a bench from running on this machine."""
