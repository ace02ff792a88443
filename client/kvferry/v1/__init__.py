"""Stubs generated from protos/kvferry/v1 by `make stubs`."""
