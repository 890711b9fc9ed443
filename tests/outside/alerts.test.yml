# For `promtool test rules`: no alert fires while all is well, and each fires when it is not.
rule_files: [../../config/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'tallyhook_database_up', values: '1x60 0x60'}
      - {series: 'tallyhook_events_processed_total{source="s"}', values: '0+100x120'}
      - {series: 'tallyhook_events_failed_total{source="s"}', values: '0+1x60 60+50x60'}
      - {series: 'tallyhook_alert{name="dead_letters",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="backlog",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="silence",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="rejections",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="reconcile_failing",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="recipient_behind",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="missing_events",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="mixed_modes",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="unclaimed",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="ledger_break",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="wrong_account",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="same_account",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="wrong_clock",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="gap",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="ignoring",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="thin_events",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="refusing",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="misdirected",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="unattended",source="s"}', values: '_x60 1x60'}
      - {series: 'tallyhook_alert{name="misnamed_product",source="s"}', values: '_x60 1x60'}
    promql_expr_test:
      - {expr: 'count(ALERTS)', eval_time: 55m, exp_samples: []}
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 115m, exp_samples: [{labels: '{}', value: 22}]}
