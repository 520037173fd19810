{{/* The name of the release's objects. A release's name has at most 53 characters, and a Service's 63. */}}
{{- define "fastlb.name" -}}
{{ contains "fastlb" .Release.Name | ternary .Release.Name (printf "%s-fastlb" .Release.Name) | trunc 58 }}
{{- end }}

{{/* Kubernetes lets no upgrade change a Deployment's selector, so this must stay as it is. */}}
{{- define "fastlb.selector" -}}
app: {{ include "fastlb.name" . }}
{{- end }}

{{- define "fastlb.labels" -}}
{{ include "fastlb.selector" . }}
app.kubernetes.io/name: fastlb
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "fastlb.metadata" -}}
name: {{ include "fastlb.name" . }}
labels:
  {{- include "fastlb.labels" . | nindent 2 }}
{{- end }}

{{/* What several replicas lose without a store. It is empty if they lose nothing. */}}
{{- define "fastlb.warning" -}}
{{- if and (gt (int .Values.replicas) 1) (not .Values.state.url) -}}
WARNING: the {{ .Values.replicas }} replicas have no store, so they share nothing. Set state.url, or else:
- each routes by its own view of caches and load, which lowers the cache hit rate and delays first tokens;
- a session breaks when it changes replica;
- a worker that is added or cordoned at one replica is so at that one alone, until it restarts;
- a pause or a weight update holds back the requests of one replica only.
{{- end }}
{{- end }}
