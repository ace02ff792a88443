"""The Prefill service: computes a prompt and exports its KV."""
