# The job's config, and the volume for its data and output. With s3:// URLs for both, no volume is needed.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ps-trainer
data:
  job.yaml: |
    output: /shared/output
    passes:
      days: 20240101+          # never ends: a StatefulSet would start a finished job again
    data:
      path: /shared/data/%Y%m%d/%H
      label: click
      sparse: [user, item]
    cluster:
      servers: 1
      world_size: 4            # rank 0, and the replicas of ps-trainer-ranks
      address: ps-trainer-lead:29400
      join_seconds: 600        # outlasts the back-off of a restarting container
    monitor:
      host: 0.0.0.0            # the kubelet probes the pod's address
      port: 9400
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ps-trainer
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
