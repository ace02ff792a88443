"""The public server, gRPC and OpenAI, over any source of tokens."""
