- id: keymount-check
  name: keymount check
  description: Finds sensitive values and broken references in Kubernetes manifests
  entry: keymount check .
  language: rust
  # A manifest is judged with the others, so the whole repository is read.
  pass_filenames: false
  files: '\.(ya?ml|json|env|tpl|properties)$'
