"""The service in front of an engine: its requests, its feeds and its life cycle."""
