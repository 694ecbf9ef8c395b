# Prometheus alert rules. Add this file to rule_files.
groups:
  - name: dllm-triton
    rules:
      - alert: DllmRequestsFail
        expr: sum by (instance, model) (increase(dllm_requests_total{outcome=~"error|engine_down"}[5m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} fails requests by its own fault. The log has their ids."
      - alert: DllmPassIsStuck
        expr: dllm_requests_running > 0 and increase(dllm_forward_passes_total[2m]) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} has requests, and has not started a pass for minutes."
      - alert: DllmIsGone
        expr: present_over_time(dllm_kv_tokens_total[1h]) unless on (model) dllm_kv_tokens_total
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No replica serves {{ $labels.model }}, which was served within the last hour."
      - alert: DllmTurnsRequestsAway
        expr: >-
          sum by (model) (rate(dllm_requests_total{outcome=~"queue_full|deadline"}[5m]))
          / sum by (model) (rate(dllm_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 1% of requests to {{ $labels.model }} meet a full queue or a deadline. Add replicas."
      - alert: DllmQueueStays
        expr: min_over_time(dllm_requests_waiting[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Requests to {{ $labels.model }} have been waiting for minutes on end. Add replicas."
      - alert: DllmKernelWasReplaced
        expr: dllm_kernel_fallbacks_total > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} answers rightly but more slowly, since a kernel failed its check. The start-up log names it."
      - alert: DllmPoolIsTooSmall
        expr: >-
          sum by (instance, model) (rate(dllm_preemptions_total[5m]))
          / sum by (instance, model) (rate(dllm_requests_total[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} preempts often. Raise max_total_tokens, or add replicas."
