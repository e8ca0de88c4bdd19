---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
  name: secretproviderclasses.secrets-store.csi.x-k8s.io
spec:
  group: secrets-store.csi.x-k8s.io
  names:
    kind: SecretProviderClass
    plural: secretproviderclasses
  scope: Namespaced
  versions:
  - name: v1
    schema:
      openAPIV3Schema:
        description: Declares the secrets in a volume, and the login that reads them.
        properties:
          spec:
            description: The provider and its parameters.
            properties:
              parameters:
                additionalProperties:
                  type: string
                description: The provider's settings.
                type: object
              provider:
                description: "`vault`, `openbao`, or the name of a provider plug-in on the node."
                type: string
              secretObjects:
                description: Kubernetes Secrets to keep in sync with the volume's files.
                items:
                  description: A Kubernetes Secret that is synced from the volume's files.
                  properties:
                    annotations:
                      additionalProperties:
                        type: string
                      description: Annotations to set on the Secret.
                      type: object
                    data:
                      description: The Secret's keys. If empty, each file of the volume becomes a key.
                      items:
                        description: Maps one file of the volume to one key of the Secret.
                        properties:
                          key:
                            description: The key in the Secret.
                            type: string
                          objectName:
                            description: The name of a file in the volume.
                            type: string
                        type: object
                      type: array
                    labels:
                      additionalProperties:
                        type: string
                      description: Labels to set on the Secret.
                      type: object
                    secretName:
                      description: The Secret's name.
                      type: string
                    type:
                      description: The Secret's type. Defaults to Opaque.
                      type: string
                  type: object
                type: array
            type: object
          status:
            type: object
        type: object
    served: true
    storage: true
  - deprecated: true
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Declares the secrets in a volume, and the login that reads them.
        properties:
          spec:
            description: The provider and its parameters.
            properties:
              parameters:
                additionalProperties:
                  type: string
                description: The provider's settings.
                type: object
              provider:
                description: "`vault`, `openbao`, or the name of a provider plug-in on the node."
                type: string
              secretObjects:
                description: Kubernetes Secrets to keep in sync with the volume's files.
                items:
                  description: A Kubernetes Secret that is synced from the volume's files.
                  properties:
                    annotations:
                      additionalProperties:
                        type: string
                      description: Annotations to set on the Secret.
                      type: object
                    data:
                      description: The Secret's keys. If empty, each file of the volume becomes a key.
                      items:
                        description: Maps one file of the volume to one key of the Secret.
                        properties:
                          key:
                            description: The key in the Secret.
                            type: string
                          objectName:
                            description: The name of a file in the volume.
                            type: string
                        type: object
                      type: array
                    labels:
                      additionalProperties:
                        type: string
                      description: Labels to set on the Secret.
                      type: object
                    secretName:
                      description: The Secret's name.
                      type: string
                    type:
                      description: The Secret's type. Defaults to Opaque.
                      type: string
                  type: object
                type: array
            type: object
          status:
            type: object
        type: object
    served: true
    storage: false
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
  name: secretproviderclasspodstatuses.secrets-store.csi.x-k8s.io
spec:
  group: secrets-store.csi.x-k8s.io
  names:
    kind: SecretProviderClassPodStatus
    plural: secretproviderclasspodstatuses
  scope: Namespaced
  versions:
  - name: v1
    schema:
      openAPIV3Schema:
        description: Records that a pod mounts a SecretProviderClass, and the versions of its files.
        properties:
          status:
            description: The state of the mount.
            properties:
              mounted:
                description: Whether the volume is mounted.
                type: boolean
              objects:
                description: The versions of the volume's files.
                items:
                  description: The version of one file in a volume.
                  properties:
                    id:
                      description: The name of the file, or the provider's ID of the object.
                      type: string
                    version:
                      description: An opaque version of the object.
                      type: string
                  type: object
                type: array
              podName:
                description: The name of the pod.
                type: string
              secretProviderClassName:
                description: The name of the SecretProviderClass.
                type: string
              targetPath:
                description: The path of the volume on the node.
                type: string
            type: object
        type: object
    served: true
    storage: true
  - deprecated: true
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Records that a pod mounts a SecretProviderClass, and the versions of its files.
        properties:
          status:
            description: The state of the mount.
            properties:
              mounted:
                description: Whether the volume is mounted.
                type: boolean
              objects:
                description: The versions of the volume's files.
                items:
                  description: The version of one file in a volume.
                  properties:
                    id:
                      description: The name of the file, or the provider's ID of the object.
                      type: string
                    version:
                      description: An opaque version of the object.
                      type: string
                  type: object
                type: array
              podName:
                description: The name of the pod.
                type: string
              secretProviderClassName:
                description: The name of the SecretProviderClass.
                type: string
              targetPath:
                description: The path of the volume on the node.
                type: string
            type: object
        type: object
    served: true
    storage: false
