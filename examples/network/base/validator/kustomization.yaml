apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namePrefix: validator-
labels:
  - pairs: {role: validator}
    includeSelectors: true
resources:
  - ../../node
