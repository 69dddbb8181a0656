"""The recorder behind the wrappers and the collector."""
