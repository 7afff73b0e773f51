"""Tasks in Harbor's format, which have a `task.toml`, to the same frozen Task values."""
