"""The `local` backend: bubblewrap around the host's own system, with no daemon and no image."""
