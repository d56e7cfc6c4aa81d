# Alert rules for Prometheus. tests/monitoring/alerts.yaml tests each.
groups:
  - name: sidelane
    rules:
      - alert: SidelaneLinkDown
        expr: sidelane_port_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The link of port {{ $labels.port }} is down. Run `sidelane doctor`."
      - alert: SidelaneNotReady
        expr: sidelane_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The balancer could not take over from another. /readyz says why."
      - alert: SidelaneNoReadyBackend
        expr: sidelane_service_ready_backends == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Service {{ $labels.service_name }} has no ready backend."
      - alert: SidelaneServiceFailsOpen
        expr: sidelane_service_fails_open == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "All backends of {{ $labels.service_name }} fail its health check, and all are used."
      - alert: SidelaneBackendsFailing
        expr: sidelane_service_failing_backends > 0 unless sidelane_service_fails_open == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Backends of {{ $labels.service_name }} fail its health check. See `sidelane show backends`."
      - alert: SidelaneDropsPackets
        expr: rate(sidelane_dropped_packets_total{reason=~"table_full|nat_ports_exhausted|no_buffer|tx_full|worker_full|hold_full|unresolved|no_route"}[5m]) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Packets are dropped as {{ $labels.reason }}. docs/reference/drops.md has the remedy."
      - alert: SidelanePortLosesFrames
        expr: rate(sidelane_port_receive_drops_total[5m]) > 0.001 * rate(sidelane_port_receive_packets_total[5m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Port {{ $labels.port }} loses over 0.1% of its frames. Add cores or replicas."
      - alert: SidelaneWorkerBusy
        expr: rate(sidelane_worker_busy_seconds_total[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The worker on core {{ $labels.core }} is hardly ever idle. Add cores or replicas."
      - alert: SidelaneTableFilling
        expr: sidelane_table_entries / sidelane_table_capacity_entries > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The table {{ $labels.table }} is nearly full. Raise `connections`."
      - alert: SidelaneServiceLimited
        expr: rate(sidelane_service_limited_flows_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Service {{ $labels.service_name }} refuses new flows. `sidelane show drops` says by which limit."
      - alert: SidelaneLimitNear
        expr: sidelane_service_connections / sidelane_service_connection_limit > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Service {{ $labels.service_name }} has nearly as many flows as its `limits` allow."
      - alert: SidelaneQuotaFilling
        expr: sidelane_quota_connections / sidelane_quota_connection_limit > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The quota {{ $labels.quota }} on {{ $labels.network }} is nearly used up."
      - alert: SidelanePeerNotSynced
        expr: sidelane_peer_synced == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Flows are not shared with {{ $labels.peer }}. See `sidelane show peers`."
      - alert: SidelaneReplicasDisagree
        expr: sidelane_peer_same_services == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The replica {{ $labels.peer }} has other services or backends. Check both agents."
      - alert: SidelaneAddressUnowned
        expr: min by (job, network) (sidelane_unowned_addresses) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No replica answers for some addresses on {{ $labels.network }}. See `sidelane show owners`."
      - alert: SidelaneBgpSessionDown
        expr: sidelane_bgp_session_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The BGP session with {{ $labels.peer }} is down."
      - alert: SidelaneNoLeader
        expr: max(sidelane_control_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No controller leads, so DNS and VIPs are not kept up. See their logs."
      - alert: SidelaneDataplaneNotConfigured
        expr: sidelane_control_dataplane_configured == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "An agent cannot configure its dataplane. See its log."
      - alert: SidelaneNetworkLeftOut
        expr: sidelane_control_networks_left_out > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "An agent does not serve one of its ServiceNetworks. See its log."
      - alert: SidelaneWatchFailing
        expr: rate(sidelane_control_watch_errors_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Changes to {{ $labels.resource }} are not seen. Check the API server and the roles."
      - alert: SidelaneWritesFailing
        expr: rate(sidelane_control_writes_total{result="failed"}[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The API server refuses writes. See the log."
      - alert: SidelanePodSetUpFailing
        expr: sidelane_control_failed_pods > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The node role cannot set up some pods. See its log."
      - alert: SidelaneServicesNotServed
        expr: sidelane_control_unserved_services > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No balancer serves some Services. See `kubectl describe servicenetworks`."
      - alert: SidelaneNetworkErrors
        expr: sidelane_control_network_errors > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "ServiceNetwork {{ $labels.network }} has a mistake or a failing balancer. See its status."
      - alert: SidelanePoolFilling
        expr: sidelane_control_pool_used_addresses / sidelane_control_pool_addresses > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.family }} pools of {{ $labels.network }} are nearly used up. Add to its vipPools."
