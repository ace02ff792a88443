"""The live page at /ui, and the record of recent requests that it shows."""
