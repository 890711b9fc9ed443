# Prometheus alert rules. docs/how-to/runbook.md has a section for each.
# Most only pass on the view `tallyhook.alerts`, whose thresholds `tallyhook.set_alert` changes. Every
# replica reports the same rows, so they take the `max`. The last two need a replica's own counters.
groups:
  - name: tallyhook
    rules:
      - alert: TallyhookDeadLetters
        expr: max by (source) (tallyhook_alert{name="dead_letters"})
        labels: {severity: page}
        annotations:
          summary: "There are dead letters"

      - alert: TallyhookLagging
        expr: max by (source) (tallyhook_alert{name="backlog"})
        labels: {severity: page}
        annotations:
          summary: "Events of {{ $labels.source }} are waiting"

      - alert: TallyhookSourceSilent
        expr: max by (source) (tallyhook_alert{name="silence"})
        labels: {severity: ticket}
        annotations:
          summary: "No webhook comes from {{ $labels.source }}"

      - alert: TallyhookBadSignatures
        expr: max by (source) (tallyhook_alert{name="rejections"})
        labels: {severity: page}
        annotations:
          summary: "Requests to {{ $labels.source }} fail verification"

      - alert: TallyhookReconciliationStale
        expr: max by (source) (tallyhook_alert{name="reconcile_failing"})
        labels: {severity: ticket}
        annotations:
          summary: "Lost webhooks of {{ $labels.source }} are not being healed"

      - alert: TallyhookDestinationBackedUp
        expr: max by (recipient) (tallyhook_alert{name="recipient_behind"})
        labels: {severity: page}
        annotations:
          summary: "Messages for {{ $labels.recipient }} are waiting"

      - alert: TallyhookMissingEvents
        expr: max by (source) (tallyhook_alert{name="missing_events"})
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.source }} is not sent its charge events"

      - alert: TallyhookMixedModes
        expr: max by (source) (tallyhook_alert{name="mixed_modes"})
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.source }} receives both live and test events"

      - alert: TallyhookUnclaimed
        expr: max by (source) (tallyhook_alert{name="unclaimed"})
        labels: {severity: page}
        annotations:
          summary: "Somebody has paid at {{ $labels.source }}, and no user has the plan"

      - alert: TallyhookLedgerBreak
        expr: max by (source) (tallyhook_alert{name="ledger_break"})
        labels: {severity: ticket}
        annotations:
          summary: "The ledger of {{ $labels.source }} differs from the processor's balance"

      - alert: TallyhookUnavailable
        expr: >
          min(tallyhook_database_up) == 0
          or absent(tallyhook_database_up)
          or sum(rate(tallyhook_requests_rejected_total{reason="unavailable"}[1m])) > 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Webhooks cannot be committed

      - alert: TallyhookFailing
        expr: >
          sum by (source) (rate(tallyhook_events_failed_total[15m]))
          / (sum by (source) (rate(tallyhook_events_failed_total[15m]))
            + sum by (source) (rate(tallyhook_events_processed_total[15m]))) > 0.05
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Over 5% of attempts fail for {{ $labels.source }}
