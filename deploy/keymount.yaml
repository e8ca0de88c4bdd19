# Generated from charts/keymount by 'make generate'; change the chart, not this file.
# Before applying it, replace https://vault.vault.svc:8200 with the address of your Vault.
apiVersion: v1
kind: Namespace
metadata:
  name: keymount-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# Source: keymount/crds/keymount.yaml
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
  name: applications.keymount.dev
spec:
  group: keymount.dev
  names:
    kind: Application
    plural: applications
    shortNames:
    - app
    - apps
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.sync.status
      name: Sync Status
      type: string
    - jsonPath: .status.health.status
      name: Health Status
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.sync.revision
      name: Revision
      priority: 1
      type: string
    - jsonPath: .spec.project
      name: Project
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Deploys manifests from git or a chart repository, and keeps a cluster in sync
          with them.
        properties:
          operation:
            description: Requests a sync. The controller removes this field when the sync has finished.
            properties:
              info:
                description: Informational name-value pairs.
                items:
                  additionalProperties:
                    type: string
                  type: object
                type: array
              initiatedBy:
                description: Who requested the sync.
                properties:
                  automated:
                    description: Whether automation requested the operation.
                    type: boolean
                  username:
                    description: The name of the requesting user.
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              sync:
                description: The parameters of the sync.
                properties:
                  confirm:
                    description: The UIDs of resources whose deletion is confirmed.
                    items:
                      type: string
                    type: array
                  prune:
                    description: Deletes resources that are no longer in the source.
                    type: boolean
                  revision:
                    description: >-
                      If set, the sync fails unless this is the target revision or the commit that it
                      resolves to.
                    type: string
                  syncStrategy:
                    description: Accepted for compatibility with Argo CD.
                    properties:
                      hook:
                        description: Runs hooks, which is the default.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
          spec:
            description: The sources, destination and sync policy.
            properties:
              compareOnly:
                description: >-
                  Writes only Applications and AppProjects, in this Application and all its
                  descendants.
                type: boolean
              destination:
                description: The cluster and namespace to deploy to.
                properties:
                  name:
                    description: The cluster's name, as an alternative to `server`.
                    type: string
                  namespace:
                    description: The namespace for namespaced resources that specify none.
                    type: string
                  server:
                    description: The URL of the cluster's API server.
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              ignoreDifferences:
                description: Fields that keep their live values.
                items:
                  description: Selects resources, and the fields in them that keep their live values.
                  properties:
                    group:
                      description: The API group of the resources.
                      type: string
                    jqPathExpressions:
                      description: The fields to ignore, as jq path expressions.
                      items:
                        type: string
                      type: array
                    jsonPointers:
                      description: The fields to ignore, as JSON pointers.
                      items:
                        type: string
                      type: array
                    kind:
                      description: The kind of the resources.
                      type: string
                    managedFieldsManagers:
                      description: Field managers whose fields are ignored.
                      items:
                        type: string
                      type: array
                    name:
                      description: Restricts the rule to resources with this name.
                      type: string
                    namespace:
                      description: Restricts the rule to resources in this namespace.
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              info:
                description: Informational name-value pairs. They have no effect.
                items:
                  additionalProperties:
                    type: string
                  type: object
                type: array
              pinChildren:
                description: >-
                  Pins descendant Applications from the same repository to this Application's
                  commit.
                type: boolean
              priority:
                description: >-
                  If two Applications declare the same resource, the one with the higher priority
                  owns it.
                format: int32
                type: integer
              project:
                description: The AppProject that restricts this Application. Defaults to `default`.
                type: string
              revisionHistoryLimit:
                description: The number of entries to keep in `status.history`.
                maximum: 65535
                minimum: 0
                nullable: true
                type: integer
              skipChildren:
                description: Name patterns of descendant Applications to omit.
                items:
                  type: string
                type: array
              source:
                description: The location of the manifests.
                nullable: true
                properties:
                  chart:
                    description: The name of the chart in a chart repository or registry.
                    type: string
                  directory:
                    description: Options for a directory of plain manifests.
                    properties:
                      exclude:
                        description: A glob of the files to skip.
                        type: string
                      include:
                        description: A glob of the files to read, in which `*` also matches `/`.
                        type: string
                      jsonnet:
                        description: "Not supported: rejected unless empty."
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      recurse:
                        description: Reads subdirectories too.
                        type: boolean
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  helm:
                    description: Options for `helm template`.
                    properties:
                      apiVersions:
                        description: Overrides the cluster's API versions.
                        items:
                          type: string
                        type: array
                      fileParameters:
                        description: Individual values, each read from a file.
                        items:
                          description: One `--set-file` argument of Helm.
                          properties:
                            name:
                              description: The path of the value.
                              type: string
                            path:
                              description: The path of the file, in the same form as in `valueFiles`.
                              type: string
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      ignoreMissingValueFiles:
                        description: Skips values files that do not exist.
                        type: boolean
                      kubeVersion:
                        description: Overrides the cluster's Kubernetes version.
                        type: string
                      namespace:
                        description: The namespace of the release. Defaults to the destination namespace.
                        type: string
                      parameters:
                        description: Individual values. They take precedence over all others.
                        items:
                          description: One `--set` argument of Helm.
                          properties:
                            forceString:
                              description: Treats a value such as `true` or `12` as a string.
                              type: boolean
                            name:
                              description: The path of the value, such as `image.tag`.
                              type: string
                            value:
                              description: The value, or a list as `{a,b}`.
                              type: string
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      passCredentials:
                        description: "Not supported: rejected if true."
                        type: boolean
                      releaseName:
                        description: The name of the release. Defaults to the Application's name.
                        type: string
                      skipCrds:
                        description: Omits the chart's `crds` directory.
                        type: boolean
                      skipSchemaValidation:
                        description: Skips validating the values against the chart's schema.
                        type: boolean
                      skipTests:
                        description: Omits the chart's tests.
                        type: boolean
                      valueFiles:
                        description: Values files, relative to the chart. Later files take precedence.
                        items:
                          type: string
                        type: array
                      values:
                        description: Values as YAML text. They take precedence over `valueFiles`.
                        type: string
                      valuesFrom:
                        description: >-
                          ConfigMaps and Secrets with a values document in each key. They take precedence
                          over `values`.
                        items:
                          description: A ConfigMap or Secret in the cluster that contains the Application.
                          properties:
                            kind:
                              description: ConfigMap or Secret.
                              type: string
                            name:
                              description: The name of the object.
                              type: string
                            namespace:
                              description: The namespace of the object. Defaults to the Application's namespace.
                              type: string
                            optional:
                              description: Allows the object to be absent.
                              type: boolean
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      valuesObject:
                        description: Values as an object. Overrides `values`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      version:
                        description: Has no effect.
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  kustomize:
                    description: Edits to the kustomization, applied before it is built.
                    properties:
                      commonAnnotations:
                        additionalProperties:
                          type: string
                        description: Annotations for every resource.
                        type: object
                      commonAnnotationsEnvsubst:
                        description: Expands variables such as `$ARGOCD_APP_NAME` in `commonAnnotations`.
                        type: boolean
                      commonLabels:
                        additionalProperties:
                          type: string
                        description: Labels for every resource, selector and pod template.
                        type: object
                      components:
                        description: Additional components, relative to `path`.
                        items:
                          type: string
                        type: array
                      forceCommonAnnotations:
                        description: Lets `commonAnnotations` replace the kustomization's own annotations.
                        type: boolean
                      forceCommonLabels:
                        description: Lets `commonLabels` replace the kustomization's own labels.
                        type: boolean
                      ignoreMissingComponents:
                        description: Skips components that do not exist.
                        type: boolean
                      images:
                        description: Images to replace, as `name:tag`, `name@digest` or `old=new:tag`.
                        items:
                          type: string
                        type: array
                      labelIncludeTemplates:
                        description: Adds `commonLabels` to pod templates even if `labelWithoutSelector` is set.
                        type: boolean
                      labelWithoutSelector:
                        description: Omits `commonLabels` from selectors and pod templates.
                        type: boolean
                      namePrefix:
                        description: A prefix for every resource name.
                        type: string
                      nameSuffix:
                        description: A suffix for every resource name.
                        type: string
                      namespace:
                        description: The namespace of every resource.
                        type: string
                      patches:
                        description: Additional patches, in the syntax of a kustomization.
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      replicas:
                        description: Replica counts by workload.
                        items:
                          description: The replica count of one workload.
                          properties:
                            count:
                              description: The number of replicas.
                              x-kubernetes-int-or-string: true
                            name:
                              description: The name of the workload.
                              type: string
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  name:
                    description: A display name. It has no effect.
                    type: string
                  path:
                    description: The directory in the git repository.
                    type: string
                  plugin:
                    description: "Not supported: rejected unless empty."
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  ref:
                    description: Lets other sources refer to this source's files as `$<ref>/<file>`.
                    type: string
                  repoURL:
                    description: The URL of the git repository, chart repository or OCI registry.
                    type: string
                  targetRevision:
                    description: A branch, tag, commit, chart version or version range. Defaults to HEAD.
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              sources:
                description: Several sources, whose manifests are combined. Overrides `source`.
                items:
                  description: A directory in a git repository, or a chart in a chart repository.
                  properties:
                    chart:
                      description: The name of the chart in a chart repository or registry.
                      type: string
                    directory:
                      description: Options for a directory of plain manifests.
                      properties:
                        exclude:
                          description: A glob of the files to skip.
                          type: string
                        include:
                          description: A glob of the files to read, in which `*` also matches `/`.
                          type: string
                        jsonnet:
                          description: "Not supported: rejected unless empty."
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        recurse:
                          description: Reads subdirectories too.
                          type: boolean
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    helm:
                      description: Options for `helm template`.
                      properties:
                        apiVersions:
                          description: Overrides the cluster's API versions.
                          items:
                            type: string
                          type: array
                        fileParameters:
                          description: Individual values, each read from a file.
                          items:
                            description: One `--set-file` argument of Helm.
                            properties:
                              name:
                                description: The path of the value.
                                type: string
                              path:
                                description: The path of the file, in the same form as in `valueFiles`.
                                type: string
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        ignoreMissingValueFiles:
                          description: Skips values files that do not exist.
                          type: boolean
                        kubeVersion:
                          description: Overrides the cluster's Kubernetes version.
                          type: string
                        namespace:
                          description: The namespace of the release. Defaults to the destination namespace.
                          type: string
                        parameters:
                          description: Individual values. They take precedence over all others.
                          items:
                            description: One `--set` argument of Helm.
                            properties:
                              forceString:
                                description: Treats a value such as `true` or `12` as a string.
                                type: boolean
                              name:
                                description: The path of the value, such as `image.tag`.
                                type: string
                              value:
                                description: The value, or a list as `{a,b}`.
                                type: string
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        passCredentials:
                          description: "Not supported: rejected if true."
                          type: boolean
                        releaseName:
                          description: The name of the release. Defaults to the Application's name.
                          type: string
                        skipCrds:
                          description: Omits the chart's `crds` directory.
                          type: boolean
                        skipSchemaValidation:
                          description: Skips validating the values against the chart's schema.
                          type: boolean
                        skipTests:
                          description: Omits the chart's tests.
                          type: boolean
                        valueFiles:
                          description: Values files, relative to the chart. Later files take precedence.
                          items:
                            type: string
                          type: array
                        values:
                          description: Values as YAML text. They take precedence over `valueFiles`.
                          type: string
                        valuesFrom:
                          description: >-
                            ConfigMaps and Secrets with a values document in each key. They take precedence
                            over `values`.
                          items:
                            description: A ConfigMap or Secret in the cluster that contains the Application.
                            properties:
                              kind:
                                description: ConfigMap or Secret.
                                type: string
                              name:
                                description: The name of the object.
                                type: string
                              namespace:
                                description: The namespace of the object. Defaults to the Application's namespace.
                                type: string
                              optional:
                                description: Allows the object to be absent.
                                type: boolean
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        valuesObject:
                          description: Values as an object. Overrides `values`.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        version:
                          description: Has no effect.
                          type: string
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    kustomize:
                      description: Edits to the kustomization, applied before it is built.
                      properties:
                        commonAnnotations:
                          additionalProperties:
                            type: string
                          description: Annotations for every resource.
                          type: object
                        commonAnnotationsEnvsubst:
                          description: Expands variables such as `$ARGOCD_APP_NAME` in `commonAnnotations`.
                          type: boolean
                        commonLabels:
                          additionalProperties:
                            type: string
                          description: Labels for every resource, selector and pod template.
                          type: object
                        components:
                          description: Additional components, relative to `path`.
                          items:
                            type: string
                          type: array
                        forceCommonAnnotations:
                          description: Lets `commonAnnotations` replace the kustomization's own annotations.
                          type: boolean
                        forceCommonLabels:
                          description: Lets `commonLabels` replace the kustomization's own labels.
                          type: boolean
                        ignoreMissingComponents:
                          description: Skips components that do not exist.
                          type: boolean
                        images:
                          description: Images to replace, as `name:tag`, `name@digest` or `old=new:tag`.
                          items:
                            type: string
                          type: array
                        labelIncludeTemplates:
                          description: Adds `commonLabels` to pod templates even if `labelWithoutSelector` is set.
                          type: boolean
                        labelWithoutSelector:
                          description: Omits `commonLabels` from selectors and pod templates.
                          type: boolean
                        namePrefix:
                          description: A prefix for every resource name.
                          type: string
                        nameSuffix:
                          description: A suffix for every resource name.
                          type: string
                        namespace:
                          description: The namespace of every resource.
                          type: string
                        patches:
                          description: Additional patches, in the syntax of a kustomization.
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                        replicas:
                          description: Replica counts by workload.
                          items:
                            description: The replica count of one workload.
                            properties:
                              count:
                                description: The number of replicas.
                                x-kubernetes-int-or-string: true
                              name:
                                description: The name of the workload.
                                type: string
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          type: array
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    name:
                      description: A display name. It has no effect.
                      type: string
                    path:
                      description: The directory in the git repository.
                      type: string
                    plugin:
                      description: "Not supported: rejected unless empty."
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    ref:
                      description: Lets other sources refer to this source's files as `$<ref>/<file>`.
                      type: string
                    repoURL:
                      description: The URL of the git repository, chart repository or OCI registry.
                      type: string
                    targetRevision:
                      description: A branch, tag, commit, chart version or version range. Defaults to HEAD.
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              stopOnConflict:
                description: >-
                  Applies nothing while another Application owns one of this Application's
                  resources.
                type: boolean
              syncPolicy:
                description: When and how to sync.
                properties:
                  automated:
                    description: Syncs each new revision. If absent, the Application syncs only on request.
                    nullable: true
                    properties:
                      allowEmpty:
                        description: Prunes without confirmation when the source renders no resources.
                        type: boolean
                      enabled:
                        description: Set to false to disable automated sync.
                        nullable: true
                        type: boolean
                      prune:
                        description: Deletes resources that are no longer in the source.
                        type: boolean
                      selfHeal:
                        description: Reverts changes made in the cluster.
                        type: boolean
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  managedNamespaceMetadata:
                    description: Metadata for the namespace that `CreateNamespace=true` creates.
                    nullable: true
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: Annotations to set on the namespace.
                        type: object
                      labels:
                        additionalProperties:
                          type: string
                        description: Labels to set on the namespace.
                        type: object
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  retry:
                    description: How a failed sync is retried.
                    properties:
                      backoff:
                        description: The delay between retries.
                        properties:
                          duration:
                            description: The delay before the first retry. Defaults to 5s.
                            type: string
                          factor:
                            description: The multiplier of the delay after each retry. Defaults to 2.
                            maximum: 65535
                            minimum: 0
                            nullable: true
                            type: integer
                          maxDuration:
                            description: The maximum delay. Defaults to 3m.
                            type: string
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      limit:
                        description: The maximum number of retries. A negative value means no limit.
                        format: int32
                        nullable: true
                        type: integer
                      refresh:
                        description: "Has no effect: a retry always uses the newest revision."
                        type: boolean
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  syncOptions:
                    description: Options of the form `Name=value`, such as `CreateNamespace=true`.
                    items:
                      type: string
                    type: array
                  timeout:
                    description: The timeout of each wait during a sync. Defaults to 10m.
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              templateResourceRefs:
                description: If not empty, `helm.values` is a Go template that can read these objects.
                items:
                  description: An object that `getResource` returns to the template in `helm.values`.
                  properties:
                    identifier:
                      description: The argument of `getResource`.
                      type: string
                    optional:
                      description: Allows the object to be absent.
                      type: boolean
                    resource:
                      description: The object to read, in the cluster that contains the Application.
                      properties:
                        apiVersion:
                          description: The API version of the object. Defaults to v1.
                          type: string
                        kind:
                          description: The kind of the object.
                          type: string
                        name:
                          description: The name of the object.
                          type: string
                        namespace:
                          description: The namespace of the object. Defaults to the Application's namespace.
                          type: string
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: The observed state, written by the controller.
            properties:
              conditions:
                description: >-
                  The Ready, Synced and Healthy conditions, and one for each current error or
                  warning.
                items:
                  description: A condition of an Application.
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      type: string
                    message:
                      description: A human-readable explanation.
                      type: string
                    observedGeneration:
                      description: The generation of the Application that this condition describes.
                      format: int64
                      type: integer
                    reason:
                      description: A machine-readable reason for the status.
                      type: string
                    status:
                      description: Whether the condition holds.
                      type: string
                    type:
                      description: Ready, Synced, Healthy, or the name of an error or warning.
                      type: string
                  type: object
                type: array
              findings:
                description: >-
                  The first findings of the guard in the newest render, with errors before
                  warnings.
                items:
                  description: The location of a sensitive value in a manifest. It never contains the value.
                  properties:
                    key:
                      description: The ConfigMap key, variable name or field that contains the value.
                      type: string
                    kind:
                      description: The kind of the resource.
                      type: string
                    message:
                      description: Why the value is sensitive, and how to fix the manifest.
                      type: string
                    name:
                      description: The name of the resource.
                      type: string
                    namespace:
                      description: The namespace of the resource.
                      type: string
                    severity:
                      description: An error blocks the sync, and a warning does not.
                      enum:
                      - error
                      - warning
                      type: string
                  type: object
                type: array
              health:
                description: The aggregate health of the resources.
                properties:
                  message:
                    description: The reason for the status.
                    type: string
                  status:
                    description: The health status.
                    enum:
                    - Healthy
                    - Suspended
                    - Progressing
                    - Missing
                    - Degraded
                    - Unknown
                    type: string
                type: object
              history:
                description: The most recently deployed revisions.
                items:
                  description: One successful sync.
                  properties:
                    deployedAt:
                      description: When the sync finished.
                      type: string
                    id:
                      description: The sequence number of the entry.
                      minimum: 0
                      type: integer
                    revision:
                      description: The commit or chart version of the first source.
                      type: string
                    revisions:
                      description: The revisions of all sources, if there are several.
                      items:
                        type: string
                      type: array
                  type: object
                type: array
              inputs:
                description: A digest of the render inputs of the last complete sync.
                type: string
              observedGeneration:
                description: The generation of the Application that this status describes.
                format: int64
                type: integer
              operationState:
                description: The running or most recent sync.
                nullable: true
                properties:
                  finishedAt:
                    description: When the sync finished.
                    type: string
                  message:
                    description: Details of the progress or the failure.
                    type: string
                  phase:
                    description: Whether the sync is running, has succeeded or has failed.
                    enum:
                    - Running
                    - Succeeded
                    - Failed
                    type: string
                  retryCount:
                    description: The number of retries so far.
                    minimum: 0
                    type: integer
                  startedAt:
                    description: When the sync started.
                    type: string
                  syncResult:
                    description: The revisions that the sync applies.
                    properties:
                      revision:
                        description: The commit or chart version of the first source.
                        type: string
                      revisions:
                        description: The revisions of all sources, if there are several.
                        items:
                          type: string
                        type: array
                    type: object
                type: object
              resources:
                description: "The inventory: the resources that the Application declares or still owns."
                items:
                  description: The state of one resource in the inventory.
                  properties:
                    group:
                      description: The API group. It is empty for the core group.
                      type: string
                    health:
                      description: The health of the resource, if it has one.
                      nullable: true
                      properties:
                        message:
                          description: The reason for the status.
                          type: string
                        status:
                          description: The health status.
                          enum:
                          - Healthy
                          - Suspended
                          - Progressing
                          - Missing
                          - Degraded
                          - Unknown
                          type: string
                      type: object
                    hook:
                      description: Whether the resource is a hook.
                      type: boolean
                    kind:
                      description: The kind of the resource.
                      type: string
                    message:
                      description: Details of the sync status.
                      type: string
                    name:
                      description: The name of the resource.
                      type: string
                    namespace:
                      description: The namespace. It is empty for a cluster-scoped resource.
                      type: string
                    needsConfirmation:
                      description: Whether deleting the resource requires confirmation.
                      type: boolean
                    owned:
                      description: >-
                        Whether the Application owns the resource. Set before the first apply, so a
                        crash orphans nothing.
                      type: boolean
                    requiresPruning:
                      description: Whether the resource is no longer in the source.
                      type: boolean
                    status:
                      description: Whether the live resource matches its manifest.
                      enum:
                      - Synced
                      - OutOfSync
                      - Unknown
                      type: string
                    syncWave:
                      description: The sync wave. Lower waves are applied first.
                      format: int32
                      type: integer
                    uid:
                      description: The UID of the live resource.
                      type: string
                    version:
                      description: The API version, without the group.
                      type: string
                  type: object
                type: array
              server:
                description: The cluster that contains `resources`.
                type: string
              sync:
                description: Whether the live state matches the desired state.
                properties:
                  revision:
                    description: The commit or chart version of the first source.
                    type: string
                  revisions:
                    description: The revisions of all sources, if there are several.
                    items:
                      type: string
                    type: array
                  status:
                    description: Whether the live state matches the desired state.
                    enum:
                    - Synced
                    - OutOfSync
                    - Unknown
                    type: string
                type: object
            type: object
            x-kubernetes-map-type: atomic
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
  name: appprojects.keymount.dev
spec:
  group: keymount.dev
  names:
    kind: AppProject
    plural: appprojects
  scope: Namespaced
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Restricts the sources, destinations and resource kinds of its Applications.
        properties:
          spec:
            description: The restrictions.
            properties:
              clusterResourceBlacklist:
                description: The denied cluster-scoped kinds.
                items:
                  description: Matches resources by API group, kind and name.
                  properties:
                    group:
                      description: A pattern of API groups.
                      type: string
                    kind:
                      description: A pattern of kinds.
                      type: string
                    name:
                      description: An optional pattern of resource names.
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              clusterResourceWhitelist:
                description: The allowed cluster-scoped kinds. If empty, none is allowed.
                items:
                  description: Matches resources by API group, kind and name.
                  properties:
                    group:
                      description: A pattern of API groups.
                      type: string
                    kind:
                      description: A pattern of kinds.
                      type: string
                    name:
                      description: An optional pattern of resource names.
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              description:
                description: A description of the project. It has no effect.
                type: string
              destinations:
                description: Patterns of allowed clusters and namespaces. A leading `!` denies.
                items:
                  description: A cluster and a namespace.
                  properties:
                    name:
                      description: The cluster's name, as an alternative to `server`.
                      type: string
                    namespace:
                      description: The namespace for namespaced resources that specify none.
                      type: string
                    server:
                      description: The URL of the cluster's API server.
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              guard:
                description: "`strict` rejects every sensitive value that the guard finds, and `warn` rejects none."
                nullable: true
                type: string
              namespaceResourceBlacklist:
                description: The denied namespaced kinds.
                items:
                  description: Matches resources by API group, kind and name.
                  properties:
                    group:
                      description: A pattern of API groups.
                      type: string
                    kind:
                      description: A pattern of kinds.
                      type: string
                    name:
                      description: An optional pattern of resource names.
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              namespaceResourceWhitelist:
                description: The allowed namespaced kinds. If empty, all are allowed.
                items:
                  description: Matches resources by API group, kind and name.
                  properties:
                    group:
                      description: A pattern of API groups.
                      type: string
                    kind:
                      description: A pattern of kinds.
                      type: string
                    name:
                      description: An optional pattern of resource names.
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              sourceNamespaces:
                description: Patterns of the tenant namespaces whose Applications may use this project.
                items:
                  type: string
                type: array
              sourceRepos:
                description: Patterns of allowed repository URLs. A leading `!` denies.
                items:
                  type: string
                type: array
            type: object
            x-kubernetes-preserve-unknown-fields: true
        type: object
    served: true
    storage: true

---
# Source: keymount/templates/controller.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: keymount-controller
  namespace: "keymount-system"
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: keymount
      app.kubernetes.io/instance: "keymount"
      app.kubernetes.io/component: controller

---
# Source: keymount/templates/controller-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: keymount-controller
  namespace: "keymount-system"
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
---
# Source: keymount/templates/node-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: keymount-node
  namespace: "keymount-system"
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
---
# Source: keymount/templates/crds.yaml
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
# Source: keymount/templates/crds.yaml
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


---
# Source: keymount/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keymount-controller
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [secrets-store.csi.x-k8s.io]
    resources: [secretproviderclasses]
    verbs: [get, list, watch]
  - apiGroups: [secrets-store.csi.x-k8s.io]
    resources: [secretproviderclasspodstatuses]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [secrets]
    # The controller deletes no Secret, but OpenShift requires this verb to change an object's owners.
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    verbs: [create]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    verbs: [list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [0-keymount]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [keymount-guard]
    verbs: [get, update]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get]
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets]
    verbs: [get, patch]
---
# Source: keymount/templates/node-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keymount-node
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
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
# Source: keymount/templates/user-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keymount-edit
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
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
# Source: keymount/templates/user-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keymount-view
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [secrets-store.csi.x-k8s.io]
    resources: [secretproviderclasses, secretproviderclasspodstatuses]
    verbs: [get, list, watch]
  - apiGroups: [keymount.dev]
    resources: [applications, appprojects]
    verbs: [get, list, watch]

---
# Source: keymount/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keymount-controller
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keymount-controller}
subjects:
  - {kind: ServiceAccount, name: keymount-controller, namespace: "keymount-system"}
---
# Source: keymount/templates/gitops.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keymount-gitops
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects:
  - {kind: ServiceAccount, name: keymount-controller, namespace: "keymount-system"}

---
# Source: keymount/templates/node-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keymount-node
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keymount-node}
subjects:
  - {kind: ServiceAccount, name: keymount-node, namespace: "keymount-system"}
---
# Source: keymount/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keymount-controller
  namespace: "keymount-system"
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, patch, update]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [keymount-controller]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [services]
    resourceNames: [keymount-controller]
    verbs: [get]
---
# Source: keymount/templates/node-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keymount-node
  namespace: "keymount-system"
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
rules:
  # The controller's address and CA.
  - apiGroups: [""]
    resources: [services, configmaps]
    resourceNames: [keymount-controller]
    verbs: [get]
---
# Source: keymount/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keymount-controller
  namespace: "keymount-system"
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keymount-controller}
subjects:
  - {kind: ServiceAccount, name: keymount-controller, namespace: "keymount-system"}

---
# Source: keymount/templates/node-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keymount-node
  namespace: "keymount-system"
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keymount-node}
subjects:
  - {kind: ServiceAccount, name: keymount-node, namespace: "keymount-system"}

---
# Source: keymount/templates/controller.yaml
apiVersion: v1
kind: Service
metadata:
  name: keymount-controller
  namespace: "keymount-system"
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/component: controller
  ports:
    - {name: https, port: 443, targetPort: https}
    - {name: push, port: 80, targetPort: push}
---
# Source: keymount/templates/node.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: keymount-node
  namespace: "keymount-system"
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: keymount
      app.kubernetes.io/instance: "keymount"
      app.kubernetes.io/component: node
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: keymount
        app.kubernetes.io/instance: "keymount"
        app.kubernetes.io/version: "0.1.0"
        app.kubernetes.io/component: node
    spec:
      serviceAccountName: keymount-node
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      tolerations:
      - operator: Exists
      containers:
        - name: node
          image: "keymount-node:dev"
          imagePullPolicy: IfNotPresent
          args:
            - node
            - --kubelet-dir=/var/lib/kubelet
            - --provider-dir=/providers/0
            - --provider-dir=/providers/1
            - --controller-service=keymount-controller
            - --controller-token=/etc/keymount/controller/token
            - --log-level=info
            - --log-format=text
            - --driver-name=secrets-store.csi.k8s.io
            - --refresh-interval=2m
            - "--vault-address=https://vault.vault.svc:8200"
            - "--vault-auth-mount=kubernetes"
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          ports:
            - {name: metrics, containerPort: 8095}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            # Kubernetes allows Bidirectional propagation only to a privileged container.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: Bidirectional}
            - {name: plugin, mountPath: /var/lib/kubelet/plugins/secrets-store.csi.k8s.io, mountPropagation: Bidirectional}
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: providers-0, mountPath: /providers/0, readOnly: true}
            - {name: providers-1, mountPath: /providers/1, readOnly: true}
            - {name: controller-token, mountPath: /etc/keymount/controller, readOnly: true}
      volumes:
        - name: pods
          hostPath: {path: /var/lib/kubelet/pods, type: Directory}
        - name: plugin
          hostPath: {path: /var/lib/kubelet/plugins/secrets-store.csi.k8s.io, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
        - name: providers-0
          hostPath: {path: "/etc/kubernetes/secrets-store-csi-providers", type: DirectoryOrCreate}
        - name: providers-1
          hostPath: {path: "/var/run/secrets-store-csi-providers", type: DirectoryOrCreate}
        - name: controller-token
          projected:
            sources:
              - serviceAccountToken: {audience: keymount-controller, path: token}

---
# Source: keymount/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: keymount-controller
  namespace: "keymount-system"
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: keymount
      app.kubernetes.io/instance: "keymount"
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: keymount
        app.kubernetes.io/instance: "keymount"
        app.kubernetes.io/version: "0.1.0"
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: keymount-controller
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-cluster-critical
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: keymount
              app.kubernetes.io/instance: "keymount"
              app.kubernetes.io/component: controller
      containers:
        - name: controller
          image: "keymount-controller:dev"
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - --service=keymount-controller
            - --node-account=keymount-node
            - --restart-interval=5m
            - --restart-pace=5s
            - --certificate-lifetime=30d
            - --webhook=0-keymount
            - --guard-webhook=keymount-guard
            - --gitops-dir=/var/cache/keymount
            - --poll-interval=1m
            - --log-level=info
            - --log-format=text
            - --driver-name=secrets-store.csi.k8s.io
            - --refresh-interval=2m
            - "--vault-address=https://vault.vault.svc:8200"
            - "--vault-auth-mount=kubernetes"
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: https, containerPort: 8443}
            - {name: metrics, containerPort: 8095}
            - {name: push, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/keymount}
      volumes:
        - {name: cache, emptyDir: {}}
---
# Source: keymount/templates/injector.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  # Webhooks run in the order of their names, and this one must come before an older injector.
  name: 0-keymount
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
webhooks:
  - name: claimed.keymount.dev
    # The controller fills in caBundle.
    clientConfig:
      service: {name: keymount-controller, namespace: "keymount-system", path: /v1/inject/claimed}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: Namespaced}
    admissionReviewVersions: [v1]
    sideEffects: None
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [keymount]}
    failurePolicy: Fail
    timeoutSeconds: 10
    # A later webhook may add a container.
    reinvocationPolicy: IfNeeded
    namespaceSelector:
      matchExpressions:
        - {key: keymount.dev/inject, operator: In, values: [enabled]}
    matchConditions:
      - name: opts-in
        expression: >-
          ['keymount.dev/inject', 'keymount.dev/class', 'vault.hashicorp.com/agent-inject',
          'vault.security.banzaicloud.io/vault-role', 'secrets-webhook.security.bank-vaults.io/vault-role'].exists(key,
          !object.metadata.?annotations[?key].orValue('').matches('(?i)^ *(|f|false|0|no|off) *$'))
      - name: does-not-opt-out
        expression: >-
          !object.metadata.?annotations[?'keymount.dev/inject'].orValue('').matches('(?i)^ *(f|false|0|no|off) *$')
  - name: inject.keymount.dev
    # The controller fills in caBundle.
    clientConfig:
      service: {name: keymount-controller, namespace: "keymount-system", path: /v1/inject}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: Namespaced}
    admissionReviewVersions: [v1]
    sideEffects: None
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [keymount]}
    failurePolicy: Fail
    timeoutSeconds: 10
    # A later webhook may add a container.
    reinvocationPolicy: IfNeeded
    namespaceSelector:
      matchExpressions:
        - {key: keymount.dev/inject, operator: NotIn, values: [enabled]}
    matchConditions:
      - name: opts-in
        expression: >-
          ['keymount.dev/inject', 'keymount.dev/class', 'vault.hashicorp.com/agent-inject',
          'vault.security.banzaicloud.io/vault-role', 'secrets-webhook.security.bank-vaults.io/vault-role'].exists(key,
          !object.metadata.?annotations[?key].orValue('').matches('(?i)^ *(|f|false|0|no|off) *$'))
      - name: does-not-opt-out
        expression: >-
          !object.metadata.?annotations[?'keymount.dev/inject'].orValue('').matches('(?i)^ *(f|false|0|no|off) *$')
  - name: warn.keymount.dev
    # The controller fills in caBundle.
    clientConfig:
      service: {name: keymount-controller, namespace: "keymount-system", path: /v1/warn}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: Namespaced}
    admissionReviewVersions: [v1]
    sideEffects: None
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [keymount]}
    failurePolicy: Ignore
    timeoutSeconds: 2
    matchConditions:
      - name: has-references
        expression: >-
          (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
          c.?env.orValue([]).exists(e, e.?value.orValue('').matches('(^|[$][{])(>>)?vault:([^#]*#|login)')))

---
# Source: keymount/templates/guard.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: keymount-guard
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
webhooks:
  - name: warn.guard.keymount.dev
    # The controller fills in caBundle.
    clientConfig:
      service: {name: keymount-controller, namespace: "keymount-system", path: /v1/guard/warn}
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps], scope: Namespaced}
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 1
    namespaceSelector:
      matchExpressions:
        - {key: keymount.dev/guard, operator: NotIn, values: [enforce]}
    # The controller could not start without these.
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [keymount]}
    matchConditions:
      - name: is-not-the-controllers-or-kubernetes-own
        expression: >-
          request.userInfo.username != 'system:serviceaccount:keymount-system:keymount-controller'
          && request.name != 'kube-root-ca.crt'
      # The reconciler has already scanned it, with its Application's waivers.
      - name: is-not-synced
        expression: request.options.?fieldManager.orValue('') != 'keymount-sync'
      - name: has-new-data
        expression: >-
          (has(object.data) || has(object.binaryData)) && (oldObject == null
          || object.?data != oldObject.?data || object.?binaryData != oldObject.?binaryData)
  - name: enforce.guard.keymount.dev
    # The controller fills in caBundle.
    clientConfig:
      service: {name: keymount-controller, namespace: "keymount-system", path: /v1/guard/enforce}
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps], scope: Namespaced}
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    namespaceSelector:
      matchExpressions:
        - {key: keymount.dev/guard, operator: In, values: [enforce]}
    # The controller could not start without these.
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [keymount]}
    matchConditions:
      - name: is-not-the-controllers-or-kubernetes-own
        expression: >-
          request.userInfo.username != 'system:serviceaccount:keymount-system:keymount-controller'
          && request.name != 'kube-root-ca.crt'
      # The reconciler has already scanned it, with its Application's waivers.
      - name: is-not-synced
        expression: request.options.?fieldManager.orValue('') != 'keymount-sync'
      - name: has-new-data
        expression: >-
          (has(object.data) || has(object.binaryData)) && (oldObject == null
          || object.?data != oldObject.?data || object.?binaryData != oldObject.?binaryData)

---
# Source: keymount/templates/csidriver.yaml
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: secrets-store.csi.k8s.io
  labels:
    app.kubernetes.io/name: keymount
    app.kubernetes.io/instance: "keymount"
    app.kubernetes.io/version: "0.1.0"
spec:
  attachRequired: false
  podInfoOnMount: true
  volumeLifecycleModes: [Ephemeral]
  # Each republish brings fresh tokens.
  requiresRepublish: true
  tokenRequests:
    - audience: "vault"
    - audience: ""
