# A training job that is saved to S3 when its pod is told to stop, and continues in the next pod.
# docs/kubernetes.md says what to fill in, and why it needs each privilege.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
  # The next pod starts only when this one has written its last snapshot.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # None of these counts as a failure: the store is still another pod's, the job was saved, or it was preempted.
      - action: Ignore
        onExitCodes: { containerName: train, operator: In, values: [5, 75] }
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
  template:
    spec:
      restartPolicy: Never
      # For the snapshot and its upload.
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      containers:
        - name: train
          image: gpunap-train
          command: [gpunap, run, --to, "s3://snapshots/train", --every, 10m, --on-signal, TERM, --]
          args: [python3, /app/train.py]
          workingDir: /results
          envFrom:
            # The AWS_ variables and GPUNAP_S3_KEY.
            - secretRef: { name: train-s3 }
          resources:
            # Memory: the job's own, and a copy of its GPU data. Storage: the local copy of the snapshots.
            requests: { cpu: "8", memory: 128Gi, ephemeral-storage: 256Gi }
            limits: { memory: 128Gi, nvidia.com/gpu: 1 }
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            seccompProfile: { type: Unconfined }
            appArmorProfile: { type: Unconfined }
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, SETPCAP, SYS_ADMIN, SYS_CHROOT, SYS_PTRACE, SYS_TIME]
          volumeMounts:
            - { name: results, mountPath: /results }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: results
          persistentVolumeClaim: { claimName: train-results }
        - name: shm
          emptyDir: { medium: Memory }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: train-results
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 100Gi }
