apiVersion: v2
name: service
description: One HTTP service, with its secrets from Vault
version: 1.0.0
