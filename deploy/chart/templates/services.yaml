apiVersion: v1
kind: Service
metadata:
  {{- include "fastlb.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "fastlb.selector" . | nindent 4 }}
  ports:
    - {name: {{ empty .Values.tlsSecret | ternary "http" "https" }}, port: {{ .Values.service.port }}, targetPort: http}
---
# This Service names every router, ready or not, inside the cluster only. A router with no workers is not ready, so
# the first workers join through it. It also keeps the metrics, which need no key, off a public load balancer.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "fastlb.name" . }}-pods
  labels:
    {{- include "fastlb.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "fastlb.selector" . | nindent 4 }}
  ports:
    - {name: {{ empty .Values.tlsSecret | ternary "http" "https" }}, port: 30000, targetPort: http}
    - {name: metrics, port: 29000, targetPort: metrics}
