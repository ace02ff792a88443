# Sidecars with strict mutual TLS. KV goes around them, so kvferry encrypts that itself.
istio:
  enabled: true
worker:
  flags:
    encrypt-kv: true
