groups:
  - name: keymount
    rules:
      - alert: KeymountCredentialAboutToExpire
        expr: min by (namespace) (keymount_nearest_expiry_seconds{stale="true"}) < 1800
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A credential in {{ $labels.namespace }} ends in {{ $value | humanizeDuration }} and is not being renewed.
          description: The pod's SecretsStale event gives the cause.
      - alert: KeymountSecretsStale
        expr: max by (namespace) (keymount_staleness_seconds) > 900
        labels: {severity: warning}
        annotations:
          summary: Secrets in {{ $labels.namespace }} have not refreshed for {{ $value | humanizeDuration }}.
          description: Running pods keep their files, but new ones may not start. The pods' SecretsStale events give the cause.
      - alert: KeymountMountsFailing
        expr: sum by (error_type) (increase(node_publish_error_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pods cannot start ({{ $labels.error_type }}).
          description: Their FailedMount events say what to change.
      - alert: KeymountAccountMirrorFailing
        expr: sum by (namespace) (keymount_failing_account_mirrors) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A Secret with no pod in {{ $labels.namespace }} is not being kept current.
          description: The ServiceAccount's FailedToCreateSecret event gives the cause.
      - alert: KeymountRevocationsPending
        expr: min_over_time(keymount_pending_revocations[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The credentials of ended pods are still valid, since Vault cannot be reached to revoke them.
