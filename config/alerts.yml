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

      - alert: TallyhookUnplanned
        expr: max by (source) (tallyhook_alert{name="unplanned"})
        labels: {severity: page}
        annotations:
          summary: "Somebody has paid at {{ $labels.source }} for something that is in no plan"

      - alert: TallyhookOverdue
        expr: max by (source) (tallyhook_alert{name="overdue"})
        labels: {severity: ticket}
        annotations:
          summary: "Nothing has been heard of some subscriptions at {{ $labels.source }} since their period ended"

      - alert: TallyhookPaidTwice
        expr: max(tallyhook_alert{name="paid_twice"})
        labels: {severity: ticket}
        annotations:
          summary: "An order was paid twice"

      - alert: TallyhookDuplicateSubscription
        expr: max(tallyhook_alert{name="duplicate_subscription"})
        labels: {severity: ticket}
        annotations:
          summary: "A user has two subscriptions to one plan"

      - alert: TallyhookLedgerBreak
        expr: max by (source) (tallyhook_alert{name="ledger_break"})
        labels: {severity: ticket}
        annotations:
          summary: "The ledger of {{ $labels.source }} differs from the processor's balance"

      - alert: TallyhookWrongAccount
        expr: max by (source) (tallyhook_alert{name="wrong_account"})
        labels: {severity: page}
        annotations:
          summary: "The API key of {{ $labels.source }} is for another account"

      - alert: TallyhookSameAccount
        expr: max by (source) (tallyhook_alert{name="same_account"})
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.source }} and another source are one account"

      - alert: TallyhookWrongClock
        expr: max(tallyhook_alert{name="wrong_clock"})
        labels: {severity: ticket}
        annotations:
          summary: "A replica's clock differs from the database's"

      - alert: TallyhookGap
        expr: max by (source) (tallyhook_alert{name="gap"})
        labels: {severity: ticket}
        annotations:
          summary: "Events of {{ $labels.source }} may have been missed for good"

      - alert: TallyhookIgnoring
        expr: max by (source) (tallyhook_alert{name="ignoring"})
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.source }} ignores every event"

      - alert: TallyhookThinEvents
        expr: max by (source) (tallyhook_alert{name="thin_events"})
        labels: {severity: page}
        annotations:
          summary: "Thin events of {{ $labels.source }} cannot be fetched"

      - alert: TallyhookRefusing
        expr: max by (source) (tallyhook_alert{name="refusing"})
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.source }} refuses every webhook"

      - alert: TallyhookMisdirected
        expr: max(tallyhook_alert{name="misdirected"})
        labels: {severity: page}
        annotations:
          summary: "Webhooks come to a wrong path"

      - alert: TallyhookUnattended
        expr: max by (recipient) (tallyhook_alert{name="unattended"})
        labels: {severity: page}
        annotations:
          summary: "No replica has {{ $labels.recipient }}"

      - alert: TallyhookMisnamedProduct
        expr: max(tallyhook_alert{name="misnamed_product"})
        labels: {severity: page}
        annotations:
          summary: "A plan names a source that does not exist"

      - alert: TallyhookMissingPlan
        expr: max(tallyhook_alert{name="missing_plan"})
        labels: {severity: page}
        annotations:
          summary: "The default plan does not exist"

      # A rate needs two scrapes, which are a minute apart by default. Two windows tell an outage from one refusal.
      - alert: TallyhookUnavailable
        expr: >
          min(tallyhook_database_up) == 0
          or absent(tallyhook_database_up)
          or sum(rate(tallyhook_requests_rejected_total{reason="unavailable"}[3m])) > 0
            and sum(rate(tallyhook_requests_rejected_total{reason="unavailable"}[3m] offset 2m)) > 0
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
