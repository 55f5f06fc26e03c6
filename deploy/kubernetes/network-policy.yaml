# Only the job's own pods may reach its ports. The secret does not cover the all-reduce, the metrics or a flood.
# The cluster's network plugin must enforce policies, or this has no effect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ps-trainer
spec:
  podSelector:
    matchLabels: {app: ps-trainer}
  policyTypes: [Ingress]
  ingress:
    - from:  # on any port, since each generation takes free ones
        - podSelector:
            matchLabels: {app: ps-trainer}
    - from:  # Prometheus
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 9400, protocol: TCP}
