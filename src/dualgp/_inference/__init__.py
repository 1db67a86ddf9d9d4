"""Rules that run the sites to a fixed point."""
