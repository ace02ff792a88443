# For kube-prometheus-stack, installed as `prometheus` in the namespace `monitoring`, and KEDA.
monitoring:
  podMonitor: true
  alerts: true
  dashboard: true
  labels: {release: prometheus}
prefill:
  autoscaling: {enabled: true}
decode:
  autoscaling: {enabled: true}
