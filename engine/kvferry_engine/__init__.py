"""Scheduling, block accounting, sampling and the model back ends."""
