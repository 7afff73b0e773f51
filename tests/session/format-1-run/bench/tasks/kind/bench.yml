verifier:
  timeout: 120
