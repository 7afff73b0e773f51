"""The pytest side: collection, the item, statuses, scheduling and the summary."""
