# Annotations in the styles that public charts use, by their names after vault.hashicorp.com/.
# MOUNT stands for the prefix of the mounts in agent_templates.rs.
tutorial-defaults:
  agent-inject-secret-database-config.txt: MOUNT-v2/data/db
  agent-inject-secret-legacy: MOUNT-v1/typed
tutorial-connection-string:
  agent-inject-status: update
  agent-inject-secret-database-config.txt: MOUNT-v2/data/db
  agent-inject-template-database-config.txt: |
    {{- with secret "MOUNT-v2/data/db" -}}
    postgresql://{{ .Data.data.username }}:{{ .Data.data.password | urlquery }}@{{ .Data.data.host }}:5432/shop
    {{- end -}}
service-mesh-server:
  agent-init-first: "true"
  agent-inject-secret-gossip.txt: MOUNT-v2/db
  agent-inject-template-gossip.txt: |
    {{- with secret "MOUNT-v2/db" -}}
    {{- .Data.data.password -}}
    {{- end -}}
  agent-inject-secret-serverca.crt: MOUNT-pki/cert/ca
  agent-inject-template-serverca.crt: |
    {{- with secret "MOUNT-pki/cert/ca" -}}
    {{- .Data.certificate -}}
    {{- end -}}
identity-suite:
  agent-pre-populate-only: "true"
  log-level: info
  preserve-secret-case: "true"
  secret-volume-path: /run/secrets
  agent-inject-secret-Devops-Secret.env.json: MOUNT-v2/db
  agent-inject-template-Devops-Secret.env.json: |
    {{ with secret "MOUNT-v2/db" -}}
    {{ .Data.data | toJSONPretty }}
    {{- end }}
  agent-inject-secret-license: MOUNT-v2/text
  secret-volume-path-license: /opt/in/instance/
  agent-inject-file-license: conf/server.lic
  agent-inject-template-license: '{{ with secret "MOUNT-v2/text" }}{{ .Data.data.lines }}{{ end }}'
shell-exports:
  agent-limits-cpu: 100m
  agent-requests-mem: 32Mi
  agent-inject-template-ENV: |
    {{ with secret "MOUNT-v2/data/db" -}}
    {{ range $name, $value := .Data.data -}}
    export {{ $name | toUpper | replaceAll "-" "_" }}="{{ $value }}"
    {{ end -}}
    {{- end }}
json-for-a-framework:
  agent-inject-default-template: json
  agent-inject-secret-appsettings.json: MOUNT-v2/data/typed
  agent-inject-secret-unused: ""
  agent-inject-secret-Flat: MOUNT-v1/flat
  preserve-secret-case-Flat: "true"
java-keystore:
  agent-run-as-user: "1001"
  agent-run-as-group: "0"
  agent-inject-template-keystore: '{{ with secret "MOUNT-v1/text" }}{{ base64Decode .Data.binary }}{{ end }}'
  agent-inject-file-keystore: /tls/keystore.p12
  agent-inject-perms-keystore: "400"
delimiters-for-helm:
  agent-inject-secret-values.yaml: MOUNT-v2/data/db
  agent-template-left-delim-values.yaml: "[["
  agent-template-right-delim-values.yaml: "]]"
  agent-inject-template-values.yaml: |
    user: [[ with secret "MOUNT-v2/data/db" ]][[ .Data.data.username ]][[ end ]]
    greeting: "{{ .Values.untouched }}"
monitoring-stack:
  agent-cache-enable: "false"
  template-static-secret-render-interval: 30s
  template-config-exit-on-retry-failure: "true"
  auth-path: auth/kubernetes/
  client-timeout: "20"
  client-max-retries: "3"
  agent-inject-template-admin-user: '{{ with secret "MOUNT-v2/db?version=1" }}{{ .Data.data.username }}{{ end }}'
  agent-inject-perms-admin-user: "0440"
  agent-inject-template-optional: '{{ with secret "MOUNT-v2/db" }}{{ .Data.data.absent }}{{ end }}'
  agent-inject-template-nothing: '{{ with secret "MOUNT-v2/db" }}{{ end }}'
ci-runner-script:
  auth-type: kubernetes
  agent-revoke-on-shutdown: "true"
  agent-inject-perms-start.sh: "0755"
  error-on-missing-key-start.sh: "true"
  agent-inject-template-start.sh: |
    #!/bin/sh
    {{ range secrets "MOUNT-v2/metadata/team" }}echo {{ . }}
    {{ end }}
properties-file:
  secret-volume-path: /config
  agent-inject-secret-application.properties: MOUNT-v1/db
  agent-inject-template-application.properties: |-
    {{- with secret `MOUNT-v1/db` }}
    spring.datasource.username={{ .Data.username }}
    spring.datasource.ssl={{ index .Data "ssl-mode" }}
    {{- end }}
