# Airflow may run pods in this one namespace. The pods themselves may do nothing in the cluster.
apiVersion: v1
kind: Namespace
metadata:
  name: modelkiln
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: modelkiln-builder
  namespace: modelkiln
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: modelkiln-launcher
  namespace: modelkiln
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, patch, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: modelkiln-launcher
  namespace: modelkiln
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: modelkiln-launcher
# The service accounts under which your Airflow runs tasks and triggers.
subjects:
  - kind: ServiceAccount
    name: airflow-worker
    namespace: airflow
  - kind: ServiceAccount
    name: airflow-triggerer
    namespace: airflow
