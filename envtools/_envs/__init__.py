"""Reading an env: what it returns, and what that means at an episode boundary."""
