rule_files: [../../../deploy/kubernetes/chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'headroom_volume_unhealthy{node="a",claim_namespace="shop",claim="sick",reason="VolumeDamaged"}', values: 1+0x20}
      - {series: 'headroom_volume_used_bytes{node="a",claim_namespace="shop",claim="full"}', values: 95+0x20}
      - {series: 'headroom_volume_available_bytes{node="a",claim_namespace="shop",claim="full"}', values: 5+0x20}
      - {series: 'headroom_volume_used_bytes{node="a",claim_namespace="shop",claim="roomy"}', values: 85+0x20}
      - {series: 'headroom_volume_available_bytes{node="a",claim_namespace="shop",claim="roomy"}', values: 15+0x20}
      - {series: 'headroom_autogrow_blocked{pod="0",claim_namespace="shop",claim="full",reason="AutoGrowAtLimit"}', values: 1+0x20}
      - {series: 'headroom_autogrow_blocked{pod="1",claim_namespace="shop",claim="full",reason="AutoGrowAtLimit"}', values: 1+0x20}
      - {series: 'headroom_pool_up{node="a",pool="down"}', values: 0+0x20}
      - {series: 'headroom_pool_up{node="a",pool="well"}', values: 1+0x20}
      - {series: 'headroom_pool_at_risk{node="a",pool="well"}', values: 0+0x20}
      - {series: 'headroom_pool_up{node="a",pool="thin"}', values: 1+0x20}
      - {series: 'headroom_pool_at_risk{node="a",pool="thin"}', values: 1+0x20}
      - {series: 'headroom_pool_size_bytes{node="a",pool="well"}', values: 100+0x20}
      - {series: 'headroom_pool_free_bytes{node="a",pool="well"}', values: 50+0x20}
      - {series: 'headroom_pool_size_bytes{node="a",pool="thin"}', values: 100+0x20}
      - {series: 'headroom_pool_free_bytes{node="a",pool="thin"}', values: 5+0x20}
      - {series: 'headroom_node_connected{pod="0",node="a"}', values: 0+0x20}
      - {series: 'headroom_node_connected{pod="1",node="a"}', values: 1+0x20}
      - {series: 'headroom_node_connected{pod="0",node="b"}', values: 0+0x20}
      - {series: 'headroom_autogrow_raises_total{pod="0"}', values: 0+0x20}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1m
        exp_samples: []
      - expr: max without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {value: 1, labels: '{alertname="HeadroomVolumeUnhealthy",claim_namespace="shop",claim="sick",reason="VolumeDamaged"}'}
          - {value: 1, labels: '{alertname="HeadroomVolumeNearlyFull",claim_namespace="shop",claim="full"}'}
          - {value: 1, labels: '{alertname="HeadroomAutoGrowBlocked",claim_namespace="shop",claim="full",reason="AutoGrowAtLimit"}'}
          - {value: 1, labels: '{alertname="HeadroomPoolInTrouble",node="a",pool="down"}'}
          - {value: 1, labels: '{alertname="HeadroomPoolInTrouble",node="a",pool="thin"}'}
          - {value: 1, labels: '{alertname="HeadroomPoolNearlyFull",node="a",pool="thin"}'}
          - {value: 1, labels: '{alertname="HeadroomNodeNotConnected",node="b"}'}
  - interval: 1m
    input_series:
      - {series: 'headroom_autogrow_raises_total{pod="0"}', values: 0+0x2 stale}
    promql_expr_test:
      - expr: max without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {value: 1, labels: '{alertname="HeadroomControllerMissing"}'}
