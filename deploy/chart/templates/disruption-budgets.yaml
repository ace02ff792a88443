{{- if .Values.disruptionBudgets }}
{{- /* The roles share a budget, since each is where the other's streams go if it has no peer. */}}
{{- range $group, $components := dict "coordinator" (list "coordinator") "workers" (list "prefill" "decode" "follower") }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kvferry.name" $ }}-{{ $group }}
  labels: {{- include "kvferry.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {{- include "kvferry.selectComponents" (dict "root" $ "components" $components) | nindent 4 }}
{{- end }}
{{- end }}
