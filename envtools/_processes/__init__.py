"""Child processes that cannot hang their parent or outlive it."""
