# For `promtool test rules`: no alert fires while all is well, and each fires when it is not.
rule_files: [../../config/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'tallyhook_database_up', values: '1x60 0x60'}
      - {series: 'tallyhook_oldest_pending_seconds{source="s"}', values: '5x60 400x60'}
      - {series: 'tallyhook_events_processed_total{source="s"}', values: '0+100x120'}
      - {series: 'tallyhook_events_failed_total{source="s"}', values: '0+1x60 60+50x60'}
      - {series: 'tallyhook_dead_letters{source="s"}', values: '0x60 1x60'}
      - {series: 'tallyhook_silence_seconds{source="s"}', values: '60x60 30000x60'}
      - {series: 'tallyhook_requests_rejected_total{source="s",reason="wrong_signature"}', values: '0x60 0+5x60'}
      - {series: 'tallyhook_destination_oldest_pending_seconds{destination="d"}', values: '5x60 1000x60'}
      - {series: 'tallyhook_reconcile_age_seconds{source="s"}', values: '800x60 4000x60'}
      - {series: 'tallyhook_reconcile_interval_seconds{source="s"}', values: '900x120'}
    promql_expr_test:
      - {expr: 'count(ALERTS)', eval_time: 55m, exp_samples: []}
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 115m, exp_samples: [{labels: '{}', value: 8}]}
