# For the router in routers/production-stack.yaml. Add coordinator.replicas=0 to use only that.
routers:
  productionStack: true
worker:
  # The router sends no key.
  requireApiKey: false
networkPolicy:
  routers:
    - podSelector:
        matchLabels: {app.kubernetes.io/name: production-stack-router}
