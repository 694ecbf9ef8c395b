# The configuration file of the endpoint picker, as of its release 1.5. It is no Kubernetes object.
apiVersion: inference.networking.x-k8s.io/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: prefix-cache-scorer
  - type: queue-scorer
  - type: kv-cache-utilization-scorer
  - type: metrics-data-source
  - type: core-metrics-extractor
    parameters:
      defaultEngine: dllm-triton
      engineConfigs:
        - name: dllm-triton
          queuedRequestsSpec: dllm_requests_waiting
          runningRequestsSpec: dllm_requests_running
          kvUsageSpec: dllm_kv_cache_usage_ratio
dataLayer:
  sources:
    - pluginRef: metrics-data-source
      extractors:
        - pluginRef: core-metrics-extractor
schedulingProfiles:
  - name: default
    plugins:
      - { pluginRef: prefix-cache-scorer, weight: 3 }
      - { pluginRef: queue-scorer, weight: 2 }
      - { pluginRef: kv-cache-utilization-scorer, weight: 2 }
