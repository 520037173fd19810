# fastlb in front of the SGLang pods of one namespace. See docs/kubernetes.md.
#   kubectl apply -n NAMESPACE -f docs/examples/kubernetes.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fastlb
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fastlb
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fastlb
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: fastlb
subjects:
  - kind: ServiceAccount
    name: fastlb
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fastlb
spec:
  replicas: 1
  selector:
    matchLabels:
      app: fastlb
  template:
    metadata:
      labels:
        app: fastlb
    spec:
      serviceAccountName: fastlb
      terminationGracePeriodSeconds: 190 # the preStop sleep, then --shutdown-grace-period-secs (180)
      containers:
        - name: fastlb
          image: registry.example/fastlb:0.1.0 # build your own
          command: [fastlb]
          args:
            - --host=0.0.0.0
            - --port=30000
            - --prometheus-host=0.0.0.0
            - --prometheus-port=29000
            - --pd-disaggregation
            - --service-discovery
            - --service-discovery-namespace=$(POD_NAMESPACE)
            - --service-discovery-port=30000
            - --prefill-selector=app=sglang,role=prefill
            - --decode-selector=app=sglang,role=decode
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          envFrom:
            - secretRef:
                name: fastlb # FASTLB_API_KEY, FASTLB_ADMIN_API_KEY
                optional: true
          ports:
            - name: http
              containerPort: 30000
            - name: metrics
              containerPort: 29000
          livenessProbe:
            httpGet:
              path: /liveness
              port: http
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readiness
              port: http
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep:
                seconds: 5 # until the Service has stopped sending new connections here
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
---
apiVersion: v1
kind: Service
metadata:
  name: fastlb
spec:
  selector:
    app: fastlb
  ports:
    - name: http
      port: 30000
      targetPort: http
