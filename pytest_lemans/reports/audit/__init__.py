"""Plain rules that find signs of cheating in stored trials. They change no grade and write nothing."""
