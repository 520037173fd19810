{{- if .Values.disruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "fastlb.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow # Routers with no workers are not ready, and must not block a node's drain.
  selector:
    matchLabels:
      {{- include "fastlb.selector" . | nindent 6 }}
{{- end }}
