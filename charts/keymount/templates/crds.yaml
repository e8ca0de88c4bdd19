{{- /* Not in crds/, from where Helm 4 would overwrite upstream's. Their keep policy makes them outlive the release. */}}
{{- if .Values.crds.install }}
{{- range .Files.Get "files/crds.yaml" | splitList "---\n" | compact }}
{{- if not (lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (fromYaml .).metadata.name) }}
---
{{ . }}
{{- end }}
{{- end }}
{{- end }}
