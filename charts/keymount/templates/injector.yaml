{{- if and .Values.controller.enabled .Values.injector.enabled }}
{{- $name := include "keymount.name" . }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  # Webhooks run in the order of their names, and this one must come before an older injector.
  name: 0-{{ $name }}
  labels:
    {{- include "keymount.labels" . | nindent 4 }}
webhooks:
  {{- range $hook, $path := dict "inject" "/v1/inject" "claimed" "/v1/inject/claimed" "warn" "/v1/warn" }}
  - name: {{ $hook }}.keymount.dev
    # The controller fills in caBundle.
    clientConfig:
      service: {name: {{ $name }}-controller, namespace: {{ quote $.Release.Namespace }}, path: {{ $path }}}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: Namespaced}
    admissionReviewVersions: [v1]
    sideEffects: None
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [keymount]}
    {{- if eq $hook "warn" }}
    failurePolicy: Ignore
    timeoutSeconds: 2
    matchConditions:
      - name: has-references
        expression: >-
          (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
          c.?env.orValue([]).exists(e, e.?value.orValue('').matches('(^|[$][{])(>>)?vault:([^#]*#|login)')))
    {{- else }}
    failurePolicy: Fail
    timeoutSeconds: 10
    # A later webhook may add a container.
    reinvocationPolicy: IfNeeded
    namespaceSelector:
      matchExpressions:
        - {key: keymount.dev/inject, operator: {{ eq $hook "claimed" | ternary "In" "NotIn" }}, values: [enabled]}
    matchConditions:
      - name: opts-in
        expression: >-
          ['keymount.dev/inject', 'keymount.dev/class', 'vault.hashicorp.com/agent-inject',
          'vault.security.banzaicloud.io/vault-role', 'secrets-webhook.security.bank-vaults.io/vault-role'].exists(key,
          !object.metadata.?annotations[?key].orValue('').matches('(?i)^ *(|f|false|0|no|off) *$'))
      - name: does-not-opt-out
        expression: >-
          !object.metadata.?annotations[?'keymount.dev/inject'].orValue('').matches('(?i)^ *(f|false|0|no|off) *$')
    {{- end }}
  {{- end }}
{{- with .Values.injector.registry.caCert }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "keymount.metadata" (list $ "registry-ca") | nindent 2 }}
data:
  {{ sha256sum . | trunc 8 }}.crt: {{ toJson . }}
{{- end }}
{{- end }}
