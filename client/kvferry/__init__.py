"""The kvferry client."""
