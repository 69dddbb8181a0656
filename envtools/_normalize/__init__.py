"""`Normalizer`, and its parts."""
