# Required: an image built from deploy/Dockerfile, with its tag or digest.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Several replicas act as one only if they have a store.
replicas: 1

state:
  # The store: Redis or Valkey, as redis://[USER@]HOST:PORT[/DB], or rediss:// for TLS. It must hold no password.
  url: ""
  # The Secret that holds the store's password, and the password's key in it.
  passwordSecret: ""
  passwordKey: redis-password
  # The fleet's name in the store. The default is NAMESPACE.RELEASE, so that releases can share a store.
  name: ""

discovery:
  # Without discovery the router gets no rights in the cluster, and `args` lists its workers.
  enabled: true
  # Where the workers' pods are. The default is the release's namespace.
  namespace: ""
  # The port that every worker serves HTTP on.
  port: 30000
  # The labels of each role's pods, as `kubectl -l` takes them. An empty selector leaves its role out.
  prefill: app=sglang,role=prefill
  decode: app=sglang,role=decode
  plain: ""

# The Secret whose keys become environment variables, such as FASTLB_API_KEY and FASTLB_ADMIN_API_KEY.
# A Secret that is named here must exist. By default the router takes the one with its own name, if there is one.
keysSecret: ""
# A Secret whose key fastlb.toml is the router's --config, with tenants and their keys. The router follows its changes.
configSecret: ""
# A Secret of type kubernetes.io/tls. With it the router serves HTTPS.
tlsSecret: ""

# The address to listen on. A cluster with IPv6 needs "::".
host: 0.0.0.0
# More flags, one word to an item, such as [--policy=round_robin, --dp-aware].
args: []

shutdown:
  # The router serves on for this long, until the Service has stopped sending it new connections.
  delaySeconds: 5
  # Then running requests get this long to finish.
  graceSeconds: 180

service:
  type: ClusterIP
  port: 30000
  annotations: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
alerts:
  enabled: false
  labels: {}

# A ConfigMap with the dashboard, for Grafana's sidecar. One dashboard shows every release, so enable it in one.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# With KEDA and the serviceMonitor, each role that is listed here is scaled.
autoscaling:
  prometheus: "" # Such as http://prometheus-operated.monitoring:9090
  # A role grows while it is busier than this, or its backlog is longer than this.
  busy: 0.7
  backlogSeconds: 5
  roles: {}
    # prefill: {target: {name: sglang-prefill}, min: 1, max: 8}
    # decode: {target: {name: sglang-decode}, min: 2, max: 16}

# These go into the pod as they are.
resources:
  requests:
    cpu: "1"
    memory: 512Mi
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  seccompProfile:
    type: RuntimeDefault
env: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
