"""`lemans-remote`: runs the harness itself in Daytona sandboxes, and brings the results home."""
