{{- $name := include "keymount.name" . }}
{{- /* The rights that upstream aggregates, under our own names so that both charts can be installed at once. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-edit
  labels:
    {{- include "keymount.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [secrets-store.csi.x-k8s.io]
    resources: [secretproviderclasses]
    verbs: [get, list, watch, create, update, patch, delete]
  # For `keymount refresh pod/NAME`.
  - apiGroups: [secrets-store.csi.x-k8s.io]
    resources: [secretproviderclasspodstatuses]
    verbs: [patch]
  - apiGroups: [keymount.dev]
    resources: [applications]
    verbs: [get, list, watch, create, update, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-view
  labels:
    {{- include "keymount.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [secrets-store.csi.x-k8s.io]
    resources: [secretproviderclasses, secretproviderclasspodstatuses]
    verbs: [get, list, watch]
  - apiGroups: [keymount.dev]
    resources: [applications, appprojects]
    verbs: [get, list, watch]
