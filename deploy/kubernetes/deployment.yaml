apiVersion: apps/v1
kind: Deployment
metadata:
  name: dllm-triton
spec:
  selector:
    matchLabels: { app: dllm-triton }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app: dllm-triton }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      # Kubernetes would otherwise set variables named DLLM_..., like our settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 55 # preStop, shutdown_grace, and time to exit
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      containers:
        - name: server
          image: dllm-triton:0.1.0 # push the Dockerfile's image, and name it here
          args: ["--openai-port", "8080"]
          env:
            - { name: DLLM_MODEL, value: JetLM/SDAR-8B-Chat }
            - { name: DLLM_SHUTDOWN_GRACE, value: "30" }
            - name: DLLM_API_KEY # without this secret, no port asks for a key
              valueFrom:
                secretKeyRef: { name: dllm-triton, key: api-key, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
            - { name: openai, containerPort: 8080 }
          resources:
            requests: { cpu: "4", memory: 24Gi }
            limits: { nvidia.com/gpu: 1 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          startupProbe: # the first start downloads the weights
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /v2/health/live, port: http }
            periodSeconds: 15
            timeoutSeconds: 5
          lifecycle:
            preStop: # lets the Service stop sending before the server stops listening
              sleep: { seconds: 10 }
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            - { name: cache, mountPath: /cache }
      volumes:
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
        - name: cache
          emptyDir: {}
