"""The two data types and their helpers. This layer needs NumPy alone."""
