# For AIBrix's gateway. Add coordinator.replicas=0 to use only that.
# AIBrix finds pods by this name, in a label, so it can have no slash.
servedModelName: my-model
routers:
  aibrix: true
worker:
  requireApiKey: false
networkPolicy:
  routers:
    # Its plug-in calls the prefill worker and reads metrics, and Envoy calls the decode worker.
    - namespaceSelector:
        matchExpressions:
          - key: kubernetes.io/metadata.name
            operator: In
            values: [aibrix-system, envoy-gateway-system]
