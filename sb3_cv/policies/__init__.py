"""One interface to the classes of SB3 policies."""
