# For `promtool test rules`: a sound node, and one on which everything is wrong.
rule_files: [../../../packaging/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="gpu-shared", instance="good"}', values: 1x30 }
      - { series: 'up{job="gpu-shared", instance="bad"}', values: 0x30 }
      - { series: 'gpu_shared_card_healthy{instance="good"}', values: 1x30 }
      - { series: 'gpu_shared_card_healthy{instance="bad"}', values: 0x30 }
      - { series: 'gpu_shared_card_unwatched{instance="good"}', values: 0x30 }
      - { series: 'gpu_shared_card_unwatched{instance="bad"}', values: 1x30 }
      - { series: 'gpu_shared_card_kills_total{instance="good"}', values: 4x30 }
      - { series: 'gpu_shared_card_kills_total{instance="bad"}', values: 0x20 1x10 }
      - { series: 'gpu_shared_share_memory_limit_bytes{instance="good"}', values: 4x30 }
      - { series: 'gpu_shared_share_memory_limit_bytes{instance="bad"}', values: 4x30 }
      - { series: 'gpu_shared_share_memory_used_bytes{instance="good"}', values: 4x30 }
      - { series: 'gpu_shared_share_memory_used_bytes{instance="bad"}', values: 5x30 }
      - { series: 'gpu_shared_share_refusals_total{instance="good"}', values: 0x20 9x10 }
      - { series: 'gpu_shared_share_refusals_total{instance="bad"}', values: 0+1x30 }
      - { series: 'gpu_shared_card_memory_total_bytes{instance="good"}', values: 16x30 }
      - { series: 'gpu_shared_card_memory_total_bytes{instance="bad"}', values: 16x30 }
      - { series: 'gpu_shared_card_memory_booked_bytes{instance="good"}', values: 12x30 }
      - { series: 'gpu_shared_card_memory_booked_bytes{instance="bad"}', values: 12x30 }
      - { series: 'gpu_shared_card_memory_others_bytes{instance="good"}', values: 4x30 }
      - { series: 'gpu_shared_card_memory_others_bytes{instance="bad"}', values: 5x30 }
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{instance="bad"}', value: 7 }
