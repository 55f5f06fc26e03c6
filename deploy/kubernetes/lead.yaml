# Rank 0. Its server runs the pass loop and answers the probes for the whole job.
apiVersion: v1
kind: Service
metadata:
  name: ps-trainer-lead
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # it gets ready only after the other ranks have found it
  selector: {app: ps-trainer, part: lead}
  ports:
    - {name: ranks, port: 29400}
    - {name: monitor, port: 9400}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ps-trainer-lead
spec:
  serviceName: ps-trainer-lead
  replicas: 1
  selector:
    matchLabels: {app: ps-trainer, part: lead}
  template:
    metadata:
      labels: {app: ps-trainer, part: lead}
    spec:
      terminationGracePeriodSeconds: 300  # SIGTERM makes the job commit its position
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: ps-trainer:0.2.0
          args: [train, /etc/ps-trainer/job.yaml, cluster.rank=0]
          ports:
            - {name: monitor, containerPort: 9400}
          startupProbe:  # the ranks meet and compile their kernels first
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:  # slow on purpose: the supervisor replaces a dead server sooner
            httpGet: {path: /healthz, port: monitor}
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 9
          resources:
            requests: {cpu: "2", memory: 16Gi}
            limits: {cpu: "2", memory: 16Gi}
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
