"""Files on disk to frozen Task values."""
