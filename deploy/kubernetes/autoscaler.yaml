# Needs an adapter, such as prometheus-adapter, that offers this gauge as a pod metric.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dllm-triton
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: dllm-triton }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: { name: dllm_requests_waiting }
        target: { type: AverageValue, averageValue: "8" }
  behavior:
    scaleDown: # a replica takes minutes to start, so give one up slowly
      stabilizationWindowSeconds: 600
      policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
