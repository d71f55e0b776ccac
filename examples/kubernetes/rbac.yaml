# The runner's service account, and every permission that Markov uses.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: markov
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: markov
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, list, watch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # Some reasons why a pod cannot start are recorded only as Events.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # Only for artifacts that are read from pods. Drop this rule if you have none.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: markov
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: markov}
subjects:
  - {kind: ServiceAccount, name: markov}
