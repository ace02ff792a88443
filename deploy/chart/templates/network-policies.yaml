{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $name := include "kvferry.name" $ }}
{{- $isExposed := ne $.Values.coordinator.service.type "ClusterIP" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "kvferry.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvferry.selector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "kvferry.selector" $ | nindent 14 }}
    {{- with .scrapers }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: {{ ternary 15020 8000 $.Values.istio.enabled }}}]
    {{- end }}
{{- /* A rule with an empty list of peers would let everyone in. */}}
{{- if or .clients $isExposed }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-clients
  labels: {{- include "kvferry.labels" $ | nindent 4 }}
spec:
  podSelector: {{- include "kvferry.selectComponents" (dict "root" $ "components" (list "coordinator")) | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 50051}]
      {{- if not $isExposed }}
      from: {{- toYaml .clients | nindent 8 }}
      {{- end }}
{{- end }}
{{- with .routers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-routers
  labels: {{- include "kvferry.labels" $ | nindent 4 }}
spec:
  podSelector: {{- include "kvferry.selectComponents" (dict "root" $ "components" (list "prefill" "decode")) | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 8000}]
{{- end }}
{{- end }}
{{- end }}
