"""The two data types, and what every other layer needs to check, make and read them."""
