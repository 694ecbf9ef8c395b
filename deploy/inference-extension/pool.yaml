# Routes a Gateway's requests to the pods of ../kubernetes/deployment.yaml, as the picker chooses.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: dllm-triton
spec:
  selector:
    matchLabels: { app: dllm-triton }
  targetPorts:
    - number: 8080
  endpointPickerRef:
    name: dllm-triton-epp # the Service of your endpoint picker, which reads picker.yaml
    port: { number: 9002 }
    failureMode: FailOpen
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: dllm-triton
spec:
  parentRefs:
    - name: inference-gateway # your Gateway
  rules:
    - matches:
        - path: { type: PathPrefix, value: /v1/ }
      backendRefs:
        - { group: inference.networking.k8s.io, kind: InferencePool, name: dllm-triton }
      timeouts:
        request: 630s # longer than request_timeout
