"""Prints the keys that a busy site asks for: its home page, between pages that nobody visits twice."""

for page in range(500):
    print("/")
    print(f"/page/{page}")
