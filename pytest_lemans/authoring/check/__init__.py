"""`lemans check`: the trials that prove a task, and the report on a bench."""
