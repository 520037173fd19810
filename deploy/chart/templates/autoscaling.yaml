{{- $scaling := .Values.autoscaling }}
{{- $name := include "fastlb.name" . }}
{{- range $role, $each := $scaling.roles }}
{{- $model := ternary (printf ", model=%q" ($each.model | default "")) "" (hasKey $each "model") }}
{{- $series := printf "{namespace=%q, job=%q, role=%q%s}" $.Release.Namespace $name (replace "plain" "regular" $role) $model }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}-{{ $role }}
  namespace: {{ $.Values.discovery.namespace | default $.Release.Namespace }}
  labels:
    {{- include "fastlb.labels" $ | nindent 4 }}
spec:
  scaleTargetRef:
    {{- toYaml $each.target | nindent 4 }}
  minReplicaCount: {{ $each.min | default 1 }}
  maxReplicaCount: {{ $each.max }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # An engine takes minutes to start, and its cache is lost when it stops.
        scaleUp:
          stabilizationWindowSeconds: 60
          policies: [{type: Percent, value: 50, periodSeconds: 300}, {type: Pods, value: 1, periodSeconds: 300}]
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    {{- range $metric, $threshold := dict "fastlb_busy" $scaling.busy "fastlb_backlog_seconds" $scaling.backlogSeconds }}
    - type: prometheus
      metricType: Value
      metadata:
        serverAddress: {{ required "autoscaling.prometheus is needed to scale a role" $scaling.prometheus | quote }}
        query: {{ printf "max(avg_over_time(%s%s[2m]))" $metric $series | quote }}
        threshold: {{ $threshold | quote }}
        ignoreNullValues: "false" # A role with no figure keeps its size.
    {{- end }}
{{- end }}
