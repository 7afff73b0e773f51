"""`lemans-viewer`: stored trials as web pages, served or exported."""
