apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mainnet
resources:
  - namespace.yaml
  - ../../base
replicas:
  - {name: validator-node, count: 3}
