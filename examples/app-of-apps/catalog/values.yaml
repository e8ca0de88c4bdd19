repoURL: https://git.example.com/team/deploy.git
# The namespace of the services, and the start of their Applications' names.
environment: dev
# Folders of services/.
services:
  - web
  - worker
