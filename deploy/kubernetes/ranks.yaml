# Ranks 1 and up. They need no probes, since they exit when they lose rank 0.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ps-trainer-ranks
spec:
  serviceName: ps-trainer-ranks
  replicas: 3
  ordinals: {start: 1}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: ps-trainer, part: ranks}
  template:
    metadata:
      labels: {app: ps-trainer, part: ranks}
    spec:
      terminationGracePeriodSeconds: 300  # SIGTERM to any rank makes the job commit its position
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: ps-trainer:0.1.0
          args: [train, /etc/ps-trainer/job.yaml, cluster.rank=$(ORDINAL)]
          env:
            - name: ORDINAL
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/ps-trainer, readOnly: true}
            - {name: shared, mountPath: /shared}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: ps-trainer}}
        - {name: shared, persistentVolumeClaim: {claimName: ps-trainer}}
        - {name: scratch, emptyDir: {}}
