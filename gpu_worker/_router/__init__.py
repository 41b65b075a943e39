"""One service in front of many workers of one model."""
