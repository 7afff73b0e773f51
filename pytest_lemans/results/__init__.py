"""The Result model, its store and the secrets filter."""
