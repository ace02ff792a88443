"""The Decode service: resumes a sequence and runs it to its end."""
