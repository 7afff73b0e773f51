"""Shows how far a run is: a live board on a terminal, or else a line for each event."""
