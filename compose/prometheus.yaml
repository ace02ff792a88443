global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: kvferry
    # A service's name resolves to all its containers, so --scale needs no change here.
    dns_sd_configs:
      - names: [coordinator, prefill, decode]
        type: A
        port: 8000
        refresh_interval: 5s
    relabel_configs:
      - source_labels: [__meta_dns_name]
        target_label: component
