"""From messages to text, and from tokens back to text."""
