apiVersion: v1
kind: Pod
metadata:
  name: {{ include "stream-rater.fullname" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "stream-rater.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "stream-rater.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: ready
      {{- include "stream-rater.container" . | nindent 6 }}
      command:
        - python
        - -c
        - import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=10)
        - http://{{ include "stream-rater.fullname" . }}:{{ .Values.service.port }}/readyz
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {memory: 64Mi}
