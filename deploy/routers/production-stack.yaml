# vLLM production-stack's router, for a release called kvferry with examples/production-stack.yaml.
# Apply it with kubectl, in the release's namespace. It checks no API key.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: production-stack-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: production-stack-router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: production-stack-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: production-stack-router}
subjects:
  - {kind: ServiceAccount, name: production-stack-router}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: production-stack-router
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: production-stack-router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: production-stack-router}
    spec:
      serviceAccountName: production-stack-router
      containers:
        - name: router
          image: lmcache/lmstack-router:v0.1.12
          args:
            - --host=0.0.0.0
            - --port=8000
            - --routing-logic=disaggregated_prefill_orchestrated
            - --service-discovery=k8s
            - --k8s-namespace=$(NAMESPACE)
            - --k8s-label-selector=app.kubernetes.io/instance=kvferry,model in (prefill,decode)
            - --k8s-port=8000
            - --prefill-model-labels=prefill
            - --decode-model-labels=decode
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: production-stack-router
spec:
  selector: {app.kubernetes.io/name: production-stack-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
