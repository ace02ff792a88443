{{- if not .Values.secrets.cluster }}
{{- $name := printf "%s-cluster" (include "kvferry.name" .) -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "kvferry.labels" . | nindent 4 }}
data:
  secrets: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "secrets" (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
