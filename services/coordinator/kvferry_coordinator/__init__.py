"""Finds workers, routes each request over them and recovers it when one fails."""
