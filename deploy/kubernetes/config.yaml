# The job's config, and the volume for its data and output. With s3:// URLs for both, no volume is needed.
# Make the job's secret first. It is not among these files, so that it stays out of version control:
#   openssl rand -hex 32 | kubectl create secret generic ps-trainer --from-file=secret=/dev/stdin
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
      world_size: 4            # rank 0, and the replicas that ps-trainer-ranks starts with
      address: ps-trainer-lead:29400
      min_workers: 1           # with fewer, the job waits
      secret_file: /etc/ps-trainer-secret/secret    # or, on a trusted network, transport: rpc
    monitor:
      host: 0.0.0.0            # the kubelet probes the pod's address; "::" where that is IPv6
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
