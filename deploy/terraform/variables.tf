variable "namespace" {
  description = "Where keymount runs. It is created if absent, and never deleted."
  type        = string
  default     = "keymount-system"
}

variable "images" {
  description = "The two images that `make push` sent to your registry."
  type        = object({ node = string, controller = string })
}

variable "values" {
  description = "Further chart values, as YAML documents. The module's own win."
  type        = list(string)
  default     = []
}

variable "vault" {
  description = "Vault as the nodes reach it, its CA as PEM, and the auth mount to create."
  type = object({
    address    = string
    ca_cert    = optional(string, "")
    auth_mount = optional(string, "kubernetes")
  })
}

variable "cluster" {
  description = "The API server as Vault reaches it. A Vault that runs in the cluster needs only `runs_vault`."
  type = object({
    runs_vault = bool
    host       = optional(string)
    ca_cert    = optional(string)
  })

  validation {
    condition     = var.cluster.runs_vault || var.cluster.host != null
    error_message = "A Vault outside the cluster needs cluster.host."
  }
}

variable "repository" {
  description = "The root Application's source, and the git server's CA (HTTPS) or host keys (SSH)."
  type = object({
    url         = string
    path        = string
    revision    = optional(string, "HEAD")
    ca_cert     = optional(string)
    known_hosts = optional(string)
  })

  validation {
    condition     = !can(regex("^https?://[^/]*@", var.repository.url))
    error_message = "The URL is shown in plans and kept in the state. Put the user and password in `credential`."
  }

  validation {
    condition     = var.repository.ca_cert == null || startswith(var.repository.url, "https://")
    error_message = "repository.ca_cert is for an https:// URL. For SSH, set repository.known_hosts."
  }
}

variable "credential" {
  description = "Opens a private repository: `username` and `password`, `bearerToken`, or `sshPrivateKey`."
  type        = map(string)
  default     = {}
  sensitive   = true
  ephemeral   = true
}

variable "credential_version" {
  description = "Raise it to write a new `credential`. The state has no copy to compare with."
  type        = number
  default     = 1

  validation {
    # At 0 the provider reads the Secret back into the state.
    condition     = var.credential_version >= 1
    error_message = "credential_version starts at 1."
  }
}
