# Prometheus alert rules. docs/runbook.md has a section for each.
# The gauges come from the database, so every replica reports the same: take their `max`.
groups:
  - name: tallyhook
    rules:
      - alert: TallyhookUnavailable
        expr: >
          min(tallyhook_database_up) == 0
          or absent(tallyhook_database_up)
          or sum(rate(tallyhook_requests_rejected_total{reason="unavailable"}[1m])) > 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Webhooks cannot be committed

      - alert: TallyhookLagging
        expr: max by (source) (tallyhook_oldest_pending_seconds) > 300
        for: 5m
        labels: {severity: page}
        annotations:
          summary: An event of {{ $labels.source }} has waited over five minutes

      - alert: TallyhookFailing
        expr: >
          sum by (source) (rate(tallyhook_events_failed_total[15m]))
          / (sum by (source) (rate(tallyhook_events_failed_total[15m]))
            + sum by (source) (rate(tallyhook_events_processed_total[15m]))) > 0.05
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Over 5% of attempts fail for {{ $labels.source }}

      - alert: TallyhookDeadLetters
        expr: max by (source) (tallyhook_dead_letters) > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.source }} has dead letters"

      # Set this to a little more than your longest quiet spell.
      - alert: TallyhookSourceSilent
        expr: max by (source) (tallyhook_silence_seconds) > 6 * 3600
        labels: {severity: ticket}
        annotations:
          summary: No webhook has come from {{ $labels.source }} for six hours

      - alert: TallyhookBadSignatures
        expr: >
          sum by (source) (increase(tallyhook_requests_rejected_total{
            reason=~"wrong_signature|stale_timestamp|future_timestamp"}[10m])) > 10
        labels: {severity: page}
        annotations:
          summary: Requests to {{ $labels.source }} fail verification

      - alert: TallyhookDestinationBackedUp
        expr: max by (destination) (tallyhook_destination_oldest_pending_seconds) > 900
        for: 5m
        labels: {severity: page}
        annotations:
          summary: A delivery to {{ $labels.destination }} has waited over 15 minutes

      - alert: TallyhookReconciliationStale
        expr: >
          max by (source) (tallyhook_reconcile_age_seconds)
            > 4 * max by (source) (tallyhook_reconcile_interval_seconds)
          or max by (source) (tallyhook_reconcile_error) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: Lost webhooks of {{ $labels.source }} are not being healed
