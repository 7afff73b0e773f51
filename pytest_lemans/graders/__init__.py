"""The reporters that go into a sandbox, and reading what they found."""
