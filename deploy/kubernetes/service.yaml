apiVersion: v1
kind: Service
metadata:
  name: dllm-triton
spec:
  selector: { app: dllm-triton }
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
    - { name: openai, port: 8080, targetPort: openai }
