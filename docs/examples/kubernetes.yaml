---
# Source: fastlb/templates/disruption-budget.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fastlb
  labels:
    app: fastlb
    app.kubernetes.io/name: fastlb
    app.kubernetes.io/instance: "fastlb"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # Routers with no workers are not ready, and must not block a node's drain.
  selector:
    matchLabels:
      app: fastlb

---
# Source: fastlb/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fastlb
  labels:
    app: fastlb
    app.kubernetes.io/name: fastlb
    app.kubernetes.io/instance: "fastlb"
---
# Source: fastlb/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app: fastlb
    app.kubernetes.io/instance: fastlb
    app.kubernetes.io/name: fastlb
  name: fastlb
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
# Source: fastlb/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app: fastlb
    app.kubernetes.io/instance: fastlb
    app.kubernetes.io/name: fastlb
  name: fastlb
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: fastlb
subjects:
  - kind: ServiceAccount
    name: fastlb

---
# Source: fastlb/templates/services.yaml
apiVersion: v1
kind: Service
metadata:
  name: fastlb
  labels:
    app: fastlb
    app.kubernetes.io/name: fastlb
    app.kubernetes.io/instance: "fastlb"
spec:
  type: ClusterIP
  selector:
    app: fastlb
  ports:
    - {name: http, port: 30000, targetPort: http}
---
# Source: fastlb/templates/services.yaml
# This Service names every router, ready or not, inside the cluster only. A router with no workers is not ready, so
# the first workers join through it. It also keeps the metrics, which need no key, off a public load balancer.
apiVersion: v1
kind: Service
metadata:
  name: fastlb-pods
  labels:
    app: fastlb
    app.kubernetes.io/name: fastlb
    app.kubernetes.io/instance: "fastlb"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: fastlb
  ports:
    - {name: http, port: 30000, targetPort: http}
    - {name: metrics, port: 29000, targetPort: metrics}

---
# Source: fastlb/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fastlb
  labels:
    app: fastlb
    app.kubernetes.io/name: fastlb
    app.kubernetes.io/instance: "fastlb"
spec:
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0} # An old router stops only once a new one is ready.
  selector:
    matchLabels:
      app: fastlb
  template:
    metadata:
      labels:
        app: fastlb
        app.kubernetes.io/instance: fastlb
        app.kubernetes.io/name: fastlb
    spec:
      serviceAccountName: fastlb
      automountServiceAccountToken: true
      enableServiceLinks: false # They would set variables whose names start with FASTLB_.
      # This covers the preStop sleep, the router's grace period, and 5 s for it to exit.
      terminationGracePeriodSeconds: 190
      securityContext:
        runAsGroup: 65534
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app: fastlb
      containers:
        - name: fastlb
          image: "registry.example/fastlb:0.3.0"
          imagePullPolicy: IfNotPresent
          command: [fastlb]
          args:
            - "--host=0.0.0.0"
            - --port=30000
            - "--prometheus-host=0.0.0.0"
            - --prometheus-port=29000
            - --shutdown-grace-period-secs=180
            - --service-discovery
            - --service-discovery-namespace=$(POD_NAMESPACE)
            - --service-discovery-port=30000
            - --pd-disaggregation
            - "--decode-selector=app=sglang,role=decode"
            - "--prefill-selector=app=sglang,role=prefill"
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          envFrom:
            - secretRef: # It may set FASTLB_API_KEY and FASTLB_ADMIN_API_KEY.
                name: "fastlb"
                optional: true
          ports:
            - {name: http, containerPort: 30000}
            - {name: metrics, containerPort: 29000}
          startupProbe:
            httpGet: {path: /liveness, port: http, scheme: HTTP}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /liveness, port: http, scheme: HTTP}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readiness, port: http, scheme: HTTP}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop: # SIGTERM closes the port, so it must wait until the Service sends no new connections here.
              sleep: {seconds: 5}
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
