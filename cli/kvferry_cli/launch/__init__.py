"""Puts the services together as processes."""
