apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "fastlb.metadata" . | nindent 2 }}
{{- if .Values.discovery.enabled }}
{{- $name := include "fastlb.name" . }}
{{- $elsewhere := .Values.discovery.namespace }}
{{- /* Releases of one name in several namespaces may all look for workers in the same one. */}}
{{- $role := empty $elsewhere | ternary $name (printf "%s.%s" .Release.Namespace $name) }}
{{- $metadata := include "fastlb.metadata" . | fromYaml }}
{{- if $elsewhere }}
{{- $metadata = merge (dict "name" $role "namespace" $elsewhere) $metadata }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $role }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    {{- if $elsewhere }}
    namespace: {{ quote .Release.Namespace }}
    {{- end }}
{{- end }}
