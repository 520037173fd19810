# A rule file for Prometheus. It expects the routers in the job "fastlb"; the chart puts its release's job there.
groups:
  - name: fastlb
    rules:
      - alert: FastlbCannotServe
        expr: absent(fastlb_ready{job="fastlb"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router is ready.
          description: Either no router runs, or none has workers that can serve. GET /readiness says which are missing.

      - alert: FastlbRequestsFail
        expr: |
          sum by (namespace, job) (rate(smg_router_request_errors_total{job="fastlb", error_type!="validation_error"}[5m]))
            / sum by (namespace, job) (rate(smg_router_requests_total{job="fastlb"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."
          description: The access log gives each request's cause, and the log names the worker of each failed try.

      - alert: FastlbRouterAway
        expr: up{job="fastlb"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          description: This router is down or cannot be reached, so the other replicas may be taking all requests.

      - alert: FastlbWorkerOut
        expr: max by (namespace, job, worker) (fastlb_worker_out{job="fastlb", reason!="cordoned"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} gets no requests."
          description: GET /workers says why.

      - alert: FastlbRequestsWait
        expr: sum by (namespace, job, wait) (fastlb_waiting{job="fastlb", wait=~"queue|hold"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests keep waiting in the router, with wait={{ $labels.wait }}."
          description: With queue, the fleet or its limits are too small. With hold, a pause or an update has not ended.

      - alert: FastlbStoreAway
        expr: fastlb_state_store_up{job="fastlb"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its store."
          description: It serves from what it knows, shares nothing with other replicas, and refuses changes to the fleet.

      - alert: FastlbConfigMistake
        expr: fastlb_config_ok{job="fastlb"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not taken the last change to its config file."
          description: It serves with the earlier settings, and would not start again. Its log names the mistake.
