"""What prefill and decode share: the step loop, leases, fetching and status."""
