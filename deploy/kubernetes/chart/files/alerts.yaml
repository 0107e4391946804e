groups:
  - name: headroom
    rules:
      - alert: HeadroomVolumeUnhealthy
        expr: max by (claim_namespace, claim, reason) (headroom_volume_unhealthy) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.claim_namespace }}/{{ $labels.claim }}: {{ $labels.reason }}. Its events say more."
      - alert: HeadroomVolumeNearlyFull
        expr: >-
          max by (claim_namespace, claim)
          (headroom_volume_used_bytes / (headroom_volume_used_bytes + headroom_volume_available_bytes)) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.claim_namespace }}/{{ $labels.claim }} is over 90% full."
      - alert: HeadroomAutoGrowBlocked
        expr: max by (claim_namespace, claim, reason) (headroom_autogrow_blocked) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.claim_namespace }}/{{ $labels.claim }} needs to grow and cannot: {{ $labels.reason }}."
      - alert: HeadroomPoolInTrouble
        expr: max by (node, pool) (headroom_pool_at_risk or (1 - headroom_pool_up)) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} on {{ $labels.node }} is unavailable or at risk."
      - alert: HeadroomPoolNearlyFull
        expr: max by (node, pool) (headroom_pool_free_bytes / headroom_pool_size_bytes) < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} on {{ $labels.node }} has under 10% left for growth."
      - alert: HeadroomNodeNotConnected
        expr: max by (node) (headroom_node_connected) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is connected to no controller, so its volumes cannot grow."
      - alert: HeadroomControllerMissing
        expr: absent(headroom_autogrow_raises_total)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No controller reports metrics. Without one, no volume can be made, grown or deleted."
