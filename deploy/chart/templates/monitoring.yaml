{{- $name := include "fastlb.name" . }}
{{- $labels := include "fastlb.labels" . | fromYaml }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels:
    {{- merge dict .Values.serviceMonitor.labels $labels | toYaml | nindent 4 }}
spec:
  jobLabel: app
  selector:
    matchLabels:
      {{- include "fastlb.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      honorLabels: true # The Operator would otherwise overwrite the label `endpoint` with the port's name.
      interval: {{ .Values.serviceMonitor.interval }}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels:
    {{- merge dict .Values.alerts.labels $labels | toYaml | nindent 4 }}
spec:
  {{- $mine := printf "namespace=%q, job=%q" .Release.Namespace $name }}
  {{- .Files.Get "files/alerts.yaml" | replace "job=\"fastlb\"" $mine | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    {{- merge dict .Values.dashboard.labels $labels | toYaml | nindent 4 }}
data:
  fastlb.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
