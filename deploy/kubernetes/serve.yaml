# Scores over HTTP with the job's latest dump. Its pods are not labelled as the job's, so they cannot reach the ranks.
# Create the token first:  kubectl create secret generic ps-trainer-serve --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: ps-trainer-serve
spec:
  selector: {app: ps-trainer-serve}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ps-trainer-serve
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app: ps-trainer-serve}
  template:
    metadata:
      labels: {app: ps-trainer-serve}
    spec:
      terminationGracePeriodSeconds: 40  # the pause below, and 25 seconds for the requests in flight
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serve
          image: ps-trainer:0.2.0
          args: [serve, /shared/output, --host, 0.0.0.0, --port, "8000", --token-file, /etc/ps-trainer/token]
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # it loads torch and compiles kernels first
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:  # passes from the first dump on, also while a newer one cannot be loaded
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # the Service goes on sending requests for a moment after the pod is told to stop
              sleep: {seconds: 10}
          resources:  # one process scores for each core of the limit; a new base needs memory for two models
            requests: {cpu: "2", memory: 8Gi}
            limits: {cpu: "2", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /etc/ps-trainer, readOnly: true}
            - {name: shared, mountPath: /shared, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: token, secret: {secretName: ps-trainer-serve}}
        - {name: shared, persistentVolumeClaim: {claimName: ps-trainer, readOnly: true}}
        - {name: scratch, emptyDir: {}}
