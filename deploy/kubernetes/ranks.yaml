# Ranks 1 and up. Scale them while the job runs. They need no probes, since rank 0 watches them.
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
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: ps-trainer:0.2.0
          args: [train, /etc/ps-trainer/job.yaml, cluster.rank=$(ORDINAL)]
          lifecycle:
            preStop:  # SIGHUP ends this rank alone, where SIGTERM would stop the whole job
              exec: {command: [sh, -c, kill -HUP 1 && sleep 5]}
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
            - {name: secret, mountPath: /etc/ps-trainer-secret, readOnly: true}
            - {name: shared, mountPath: /shared}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: ps-trainer}}
        - {name: secret, secret: {secretName: ps-trainer, defaultMode: 0440}}  # for fsGroup
        - {name: shared, persistentVolumeClaim: {claimName: ps-trainer}}
        - {name: scratch, emptyDir: {}}
