{{- $name := include "keymount.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "keymount.metadata" (list . "node") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-node
  labels:
    {{- include "keymount.labels" . | nindent 4 }}
rules:
  - apiGroups: [secrets-store.csi.x-k8s.io]
    resources: [secretproviderclasses]
    verbs: [list, watch]
  - apiGroups: [secrets-store.csi.x-k8s.io]
    resources: [secretproviderclasspodstatuses]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "keymount.metadata" (list . "node") | nindent 2 }}
rules:
  # The controller's address and CA.
  - apiGroups: [""]
    resources: [services, configmaps]
    resourceNames: [{{ $name }}-controller]
    verbs: [get]
{{- include "keymount.bindings" (list . "node") }}
