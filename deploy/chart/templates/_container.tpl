{{- define "fastlb.args" -}}
- {{ printf "--host=%s" .Values.host | quote }}
- --port=30000
- {{ printf "--prometheus-host=%s" .Values.host | quote }}
- --prometheus-port=29000
- --shutdown-grace-period-secs={{ int .Values.shutdown.graceSeconds }}
{{- with .Values.discovery }}
{{- if .enabled }}
{{- if not (or .prefill .decode .plain) }}
{{- fail "discovery needs a selector: set discovery.prefill and discovery.decode, or discovery.plain" }}
{{- end }}
- --service-discovery
- --service-discovery-namespace={{ .namespace | default "$(POD_NAMESPACE)" }}
- --service-discovery-port={{ .port }}
{{- if or .prefill .decode }}
- --pd-disaggregation
{{- end }}
{{- range $flag, $labels := dict "prefill-selector" .prefill "decode-selector" .decode "selector" .plain }}
{{- if $labels }}
- {{ printf "--%s=%s" $flag $labels | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if .Values.state.url }}
- {{ .Values.state.name | default (printf "$(POD_NAMESPACE).%s" .Release.Name) | printf "--state-name=%s" | quote }}
{{- end }}
{{- if .Values.configSecret }}
- --config=/etc/fastlb/config/fastlb.toml
{{- end }}
{{- if .Values.tlsSecret }}
- --tls-cert-path=/etc/fastlb/tls/tls.crt
- --tls-key-path=/etc/fastlb/tls/tls.key
{{- end }}
{{- range .Values.args }}
{{- /* helm would print the number 1000000 as 1e+06. */}}
- {{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end }}
{{- end }}

{{- define "fastlb.env" -}}
- name: POD_NAMESPACE
  valueFrom:
    fieldRef:
      fieldPath: metadata.namespace
{{- with .Values.state }}
{{- if .url }}
{{- if not (regexMatch "(?i)^\\s*rediss?://" .url) }}
{{- fail "state.url must start with redis:// or rediss://, since a file would not outlive its pod" }}
{{- end }}
{{- if regexMatch "(?i)://.*:.*@|[?&]password=" .url }}
{{- fail "state.url would show its password to all who can read the Deployment: use state.passwordSecret" }}
{{- end }}
- name: FASTLB_STATE
  value: {{ trim .url | quote }}
{{- if .passwordSecret }}
- name: FASTLB_STATE_PASSWORD
  valueFrom:
    secretKeyRef:
      name: {{ quote .passwordSecret }}
      key: {{ quote .passwordKey }}
{{- end }}
{{- else if or .passwordSecret .name }}
{{- fail "state.passwordSecret and state.name need state.url" }}
{{- end }}
{{- end }}
{{- with .Values.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "fastlb.probes" -}}
{{- $scheme := empty .Values.tlsSecret | ternary "HTTP" "HTTPS" -}}
startupProbe:
  httpGet: {path: /liveness, port: http, scheme: {{ $scheme }}}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /liveness, port: http, scheme: {{ $scheme }}}
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /readiness, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}
