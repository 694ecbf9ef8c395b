apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: dllm-triton
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - { name: dllm, version: "1", autoSelect: true }
  containers:
    - name: kserve-container
      image: dllm-triton:0.2.0 # push the Dockerfile's image, and name it here
      args: ["--model", "/mnt/models", "--served-model-name", "{{.Name}}", "--openai-port", "8080"]
      env:
        - name: DLLM_API_KEY # without this secret, no port asks for a key
          valueFrom:
            secretKeyRef: { name: dllm-triton, key: api-key, optional: true }
      ports:
        - { containerPort: 8080, protocol: TCP }
      resources:
        requests: { cpu: "4", memory: 24Gi }
        limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: 1 }
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
      startupProbe:
        httpGet: { path: /health, port: 8080 }
        periodSeconds: 10
        failureThreshold: 90
      readinessProbe:
        httpGet: { path: /health, port: 8080 }
        timeoutSeconds: 5
      volumeMounts:
        - { name: shm, mountPath: /dev/shm }
  volumes:
    - name: shm
      emptyDir: { medium: Memory, sizeLimit: 1Gi }
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: sdar
spec:
  predictor:
    terminationGracePeriodSeconds: 45 # shutdown_grace, and time to exit
    model:
      modelFormat: { name: dllm }
      runtime: dllm-triton
      storageUri: hf://JetLM/SDAR-8B-Chat
