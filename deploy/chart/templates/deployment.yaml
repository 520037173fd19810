{{- with include "fastlb.warning" . -}}
# {{ replace "\n" "\n# " . }}
{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "fastlb.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0} # An old router stops only once a new one is ready.
  selector:
    matchLabels:
      {{- include "fastlb.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "fastlb.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "fastlb.name" . }}
      automountServiceAccountToken: {{ .Values.discovery.enabled }}
      enableServiceLinks: false # They would set variables whose names start with FASTLB_.
      # This covers the preStop sleep, the router's grace period, and 5 s for it to exit.
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.graceSeconds 5 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "fastlb.selector" . | nindent 14 }}
      {{- range $key, $value := pick .Values "affinity" "imagePullSecrets" "nodeSelector" "priorityClassName" "tolerations" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: fastlb
          image: {{ required "set image to one that you have built from deploy/Dockerfile" .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [fastlb]
          args:
            {{- include "fastlb.args" . | nindent 12 }}
          env:
            {{- include "fastlb.env" . | nindent 12 }}
          envFrom:
            - secretRef: # It may set FASTLB_API_KEY and FASTLB_ADMIN_API_KEY.
                name: {{ .Values.keysSecret | default (include "fastlb.name" .) | quote }}
                optional: {{ empty .Values.keysSecret }}
          ports:
            - {name: http, containerPort: 30000}
            - {name: metrics, containerPort: 29000}
          {{- include "fastlb.probes" . | nindent 10 }}
          lifecycle:
            preStop: # SIGTERM closes the port, so it must wait until the Service sends no new connections here.
              sleep: {seconds: {{ .Values.shutdown.delaySeconds }}}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.configSecret }}
            - {name: config, mountPath: /etc/fastlb/config, readOnly: true} # With a subPath it would get no changes.
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/fastlb/tls, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with .Values.configSecret }}
        - {name: config, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
