"""Speed and memory beside peer libraries. Run `make bench`, or `python -m benchmarks NAME...`."""
