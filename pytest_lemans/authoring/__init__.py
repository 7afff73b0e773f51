"""A bench author's tools: making, exploring and checking tasks."""
