{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stream-rater.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stream-rater.workerLabels" . | nindent 6 }}
  policyTypes: [Ingress{{ if .Values.networkPolicy.egress }}, Egress{{ end }}]
  ingress:
    - ports:
        - port: http
      from:
        # Workers forward queries to each other.
        - podSelector:
            matchLabels:
              {{- include "stream-rater.releaseLabels" . | nindent 14 }}
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  {{- with .Values.networkPolicy.egress }}
  egress:
    - to:
        - podSelector:
            matchLabels:
              {{- include "stream-rater.workerLabels" $ | nindent 14 }}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
