apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stream-rater.metadata" . | nindent 2 }}
data:
  pools.toml: {{ .Values.pools | quote }}
