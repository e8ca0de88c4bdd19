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
