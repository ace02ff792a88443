{{- if .Values.istio.enabled }}
{{- $name := include "kvferry.name" . -}}
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata:
  name: {{ $name }}
  labels: {{- include "kvferry.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvferry.selector" . | nindent 6 }}
  mtls: {mode: STRICT}
{{- /* For a headless Service, Istio can only guess whether the pods expect mutual TLS. */}}
{{- range $role := list "prefill" "decode" }}
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "kvferry.labels" $ | nindent 4 }}
spec:
  host: {{ $name }}-{{ $role }}-headless
  trafficPolicy:
    tls: {mode: ISTIO_MUTUAL}
{{- end }}
{{- end }}
