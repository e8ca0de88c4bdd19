{{- if and .Values.controller.enabled .Values.guard.admission }}
{{- $name := include "keymount.name" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ $name }}-guard
  labels:
    {{- include "keymount.labels" . | nindent 4 }}
webhooks:
  {{- range $mode := list "warn" "enforce" }}
  {{- $enforces := eq $mode "enforce" }}
  - name: {{ $mode }}.guard.keymount.dev
    # The controller fills in caBundle.
    clientConfig:
      service: {name: {{ $name }}-controller, namespace: {{ quote $.Release.Namespace }}, path: /v1/guard/{{ $mode }}}
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps], scope: Namespaced}
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ $enforces | ternary "Fail" "Ignore" }}
    timeoutSeconds: {{ $enforces | ternary 10 1 }}
    namespaceSelector:
      matchExpressions:
        - {key: keymount.dev/guard, operator: {{ $enforces | ternary "In" "NotIn" }}, values: [enforce]}
    # The controller could not start without these.
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [keymount]}
    matchConditions:
      - name: is-not-the-controllers-or-kubernetes-own
        expression: >-
          request.userInfo.username != 'system:serviceaccount:{{ $.Release.Namespace }}:{{ $name }}-controller'
          && request.name != 'kube-root-ca.crt'
      # The reconciler has already scanned it, with its Application's waivers.
      - name: is-not-synced
        expression: request.options.?fieldManager.orValue('') != 'keymount-sync'
      - name: has-new-data
        expression: >-
          (has(object.data) || has(object.binaryData)) && (oldObject == null
          || object.?data != oldObject.?data || object.?binaryData != oldObject.?binaryData)
  {{- end }}
{{- end }}
