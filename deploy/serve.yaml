# Several models on one GPU behind one endpoint. It meets the "restricted" Pod Security Standard.
# docs/kubernetes.md says what to fill in.
apiVersion: v1
kind: ConfigMap
metadata:
  name: serve
data:
  models.toml: |
    listen = "0.0.0.0:8000"
    idle = "2m"
    drain = "60s"

    [models.chat]
    command = "vllm serve Qwen/Qwen3-8B --host 127.0.0.1 --port ${PORT}"

    [models.coder]
    command = "vllm serve Qwen/Qwen2.5-Coder-7B-Instruct --host 127.0.0.1 --port ${PORT}"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve
spec:
  replicas: 1
  # The old pod has to give the GPU up first.
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: gpunap-serve }
  template:
    metadata:
      labels: { app: gpunap-serve }
    spec:
      # The drain, and ten seconds for the servers to end.
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      # A Service named vllm would otherwise set VLLM_PORT.
      enableServiceLinks: false
      # The pod's first process then reaps what a crashed server leaves.
      shareProcessNamespace: true
      containers:
        - name: serve
          image: gpunap-serve
          command: [gpunap, serve, /etc/gpunap/models.toml]
          env:
            - name: GPUNAP_API_KEY
              valueFrom:
                secretKeyRef: { name: serve-key, key: key }
          ports:
            - { name: http, containerPort: 8000 }
          # serve answers these itself. They need no key, and wake no model.
          readinessProbe:
            httpGet: { path: /readyz, port: http }
          livenessProbe:
            httpGet: { path: /livez, port: http }
            timeoutSeconds: 10
          resources:
            # Memory: the servers' own, and the GPU data of all that are parked. Storage: their weights and caches.
            requests: { cpu: "8", memory: 96Gi, ephemeral-storage: 128Gi }
            limits: { memory: 96Gi, nvidia.com/gpu: 1 }
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: { type: RuntimeDefault }
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: config, mountPath: /etc/gpunap, readOnly: true }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: config
          configMap: { name: serve }
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: { medium: Memory }
---
apiVersion: v1
kind: Service
metadata:
  name: serve
spec:
  selector: { app: gpunap-serve }
  ports:
    - { name: http, port: 80, targetPort: http }
