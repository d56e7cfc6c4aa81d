# For `promtool test rules`. Each rule has a series that must alert, and one that must not.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'sidelane_port_up{port="a"}', values: 0x60}
      - {series: 'sidelane_port_up{port="b"}', values: 1x60}
    alert_rule_test:
      - {alertname: SidelaneLinkDown, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneLinkDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, port: "a"}
            exp_annotations:
              summary: "The link of port a is down. Run `sidelane doctor`."
  - interval: 1m
    input_series:
      - {series: 'sidelane_ready{instance="a"}', values: 0x60}
      - {series: 'sidelane_ready{instance="b"}', values: 0x2 1x57}
    alert_rule_test:
      - {alertname: SidelaneNotReady, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneNotReady
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a"}
            exp_annotations:
              summary: "The balancer could not take over from another. /readyz says why."
  - interval: 1m
    input_series:
      - {series: 'sidelane_service_ready_backends{service_name="a"}', values: 0x60}
      - {series: 'sidelane_service_ready_backends{service_name="b"}', values: 2x60}
    alert_rule_test:
      - {alertname: SidelaneNoReadyBackend, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneNoReadyBackend
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, service_name: "a"}
            exp_annotations:
              summary: "Service a has no ready backend."
  - interval: 1m
    input_series:
      - {series: 'sidelane_service_fails_open{service_name="a"}', values: 1x60}
      - {series: 'sidelane_service_fails_open{service_name="b"}', values: 0x60}
    alert_rule_test:
      - {alertname: SidelaneServiceFailsOpen, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneServiceFailsOpen
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, service_name: "a"}
            exp_annotations:
              summary: "All backends of a fail its health check, and all are used."
  - interval: 1m
    input_series:
      - {series: 'sidelane_service_failing_backends{service_name="a"}', values: 1x60}
      - {series: 'sidelane_service_failing_backends{service_name="b"}', values: 3x60}
      - {series: 'sidelane_service_fails_open{service_name="b"}', values: 1x60}
    alert_rule_test:
      - {alertname: SidelaneBackendsFailing, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneBackendsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, service_name: "a"}
            exp_annotations:
              summary: "Backends of a fail its health check. See `sidelane show backends`."
  - interval: 1m
    input_series:
      - {series: 'sidelane_dropped_packets_total{reason="tx_full"}', values: 0+600x60}
      - {series: 'sidelane_dropped_packets_total{reason="other_mac"}', values: 0+600x60}
      - {series: 'sidelane_dropped_packets_total{reason="no_route"}', values: 9x60}
    alert_rule_test:
      - {alertname: SidelaneDropsPackets, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneDropsPackets
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, reason: "tx_full"}
            exp_annotations:
              summary: "Packets are dropped as tx_full. docs/reference/drops.md has the remedy."
  - interval: 1m
    input_series:
      - {series: 'sidelane_port_receive_drops_total{port="a"}', values: 0+100x60}
      - {series: 'sidelane_port_receive_packets_total{port="a"}', values: 0+10000x60}
      - {series: 'sidelane_port_receive_drops_total{port="b"}', values: 0+1x60}
      - {series: 'sidelane_port_receive_packets_total{port="b"}', values: 0+10000x60}
    alert_rule_test:
      - {alertname: SidelanePortLosesFrames, eval_time: 0m, exp_alerts: []}
      - alertname: SidelanePortLosesFrames
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, port: "a"}
            exp_annotations:
              summary: "Port a loses over 0.1% of its frames. Add cores or replicas."
  - interval: 1m
    input_series:
      - {series: 'sidelane_worker_busy_seconds_total{core="1"}', values: 0+58x60}
      - {series: 'sidelane_worker_busy_seconds_total{core="2"}', values: 0+30x60}
    alert_rule_test:
      - {alertname: SidelaneWorkerBusy, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneWorkerBusy
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, core: "1"}
            exp_annotations:
              summary: "The worker on core 1 is hardly ever idle. Add cores or replicas."
  - interval: 1m
    input_series:
      - {series: 'sidelane_table_entries{table="a"}', values: 95x60}
      - {series: 'sidelane_table_capacity_entries{table="a"}', values: 100x60}
      - {series: 'sidelane_table_entries{table="b"}', values: 50x60}
      - {series: 'sidelane_table_capacity_entries{table="b"}', values: 100x60}
    alert_rule_test:
      - {alertname: SidelaneTableFilling, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneTableFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, table: "a"}
            exp_annotations:
              summary: "The table a is nearly full. Raise `connections`."
  - interval: 1m
    input_series:
      - {series: 'sidelane_peer_synced{peer="a"}', values: 0x60}
      - {series: 'sidelane_peer_synced{peer="b"}', values: 0x1 1x58}
    alert_rule_test:
      - {alertname: SidelanePeerNotSynced, eval_time: 0m, exp_alerts: []}
      - alertname: SidelanePeerNotSynced
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, peer: "a"}
            exp_annotations:
              summary: "Flows are not shared with a. See `sidelane show peers`."
  - interval: 1m
    input_series:
      - {series: 'sidelane_peer_same_services{peer="a"}', values: 0x60}
      - {series: 'sidelane_peer_same_services{peer="b"}', values: 1x60}
    alert_rule_test:
      - {alertname: SidelaneReplicasDisagree, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneReplicasDisagree
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, peer: "a"}
            exp_annotations:
              summary: "The replica a has other services or backends. Check both agents."
  - interval: 1m
    input_series:
      - {series: 'sidelane_bgp_session_up{peer="a"}', values: 0x60}
      - {series: 'sidelane_bgp_session_up{peer="b"}', values: 1x60}
    alert_rule_test:
      - {alertname: SidelaneBgpSessionDown, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneBgpSessionDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, peer: "a"}
            exp_annotations:
              summary: "The BGP session with a is down."
  - interval: 1m
    input_series:
      - {series: 'sidelane_control_leader{instance="a"}', values: 1x5 0x54}
      - {series: 'sidelane_control_leader{instance="b"}', values: 0x60}
    alert_rule_test:
      - {alertname: SidelaneNoLeader, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneNoLeader
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No controller leads, so DNS and VIPs are not kept up. See their logs."
  - interval: 1m
    input_series:
      - {series: 'sidelane_control_dataplane_configured{instance="a"}', values: 0x60}
      - {series: 'sidelane_control_dataplane_configured{instance="b"}', values: 1x60}
    alert_rule_test:
      - {alertname: SidelaneDataplaneNotConfigured, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneDataplaneNotConfigured
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a"}
            exp_annotations:
              summary: "An agent cannot configure its dataplane. See its log."
  - interval: 1m
    input_series:
      - {series: 'sidelane_control_networks_left_out{instance="a"}', values: 1x60}
      - {series: 'sidelane_control_networks_left_out{instance="b"}', values: 0x60}
    alert_rule_test:
      - {alertname: SidelaneNetworkLeftOut, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneNetworkLeftOut
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a"}
            exp_annotations:
              summary: "An agent does not serve one of its ServiceNetworks. See its log."
  - interval: 1m
    input_series:
      - {series: 'sidelane_control_watch_errors_total{resource="pods"}', values: 0+15x60}
      - {series: 'sidelane_control_watch_errors_total{resource="nodes"}', values: 0x17 1x42}
    alert_rule_test:
      - {alertname: SidelaneWatchFailing, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneWatchFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, resource: "pods"}
            exp_annotations:
              summary: "Changes to pods are not seen. Check the API server and the roles."
  - interval: 1m
    input_series:
      - {series: 'sidelane_control_writes_total{result="failed"}', values: 0+7x60}
      - {series: 'sidelane_control_writes_total{result="done"}', values: 0+7x60}
    alert_rule_test:
      - {alertname: SidelaneWritesFailing, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneWritesFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, result: "failed"}
            exp_annotations:
              summary: "The API server refuses writes. See the log."
  - interval: 1m
    input_series:
      - {series: 'sidelane_control_failed_pods{instance="a"}', values: 2x60}
      - {series: 'sidelane_control_failed_pods{instance="b"}', values: 0x60}
    alert_rule_test:
      - {alertname: SidelanePodSetUpFailing, eval_time: 0m, exp_alerts: []}
      - alertname: SidelanePodSetUpFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a"}
            exp_annotations:
              summary: "The node role cannot set up some pods. See its log."
  - interval: 1m
    input_series:
      - {series: 'sidelane_unowned_addresses{network="a",instance="x"}', values: 1x60}
      - {series: 'sidelane_unowned_addresses{network="b",instance="x"}', values: 1x60}
      - {series: 'sidelane_unowned_addresses{network="b",instance="y"}', values: 0x60}
    alert_rule_test:
      - {alertname: SidelaneAddressUnowned, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneAddressUnowned
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, network: "a"}
            exp_annotations:
              summary: "No replica answers for some addresses on a. See `sidelane show owners`."
  - interval: 1m
    input_series:
      - {series: 'sidelane_control_unserved_services{instance="a"}', values: 3x60}
      - {series: 'sidelane_control_unserved_services{instance="b"}', values: 0x18 3 0x41}
    alert_rule_test:
      - {alertname: SidelaneServicesNotServed, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneServicesNotServed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a"}
            exp_annotations:
              summary: "No balancer serves some Services. See `kubectl describe servicenetworks`."
  - interval: 1m
    input_series:
      - {series: 'sidelane_control_network_errors{network="a"}', values: 1x60}
      - {series: 'sidelane_control_network_errors{network="b"}', values: 0x15 1x44}
    alert_rule_test:
      - {alertname: SidelaneNetworkErrors, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneNetworkErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, network: "a"}
            exp_annotations:
              summary: "ServiceNetwork a has a mistake or a failing balancer. See its status."
  - interval: 1m
    input_series:
      - {series: 'sidelane_control_pool_addresses{network="a",family="IPv4"}', values: 16x60}
      - {series: 'sidelane_control_pool_used_addresses{network="a",family="IPv4"}', values: 15x60}
      - {series: 'sidelane_control_pool_addresses{network="b",family="IPv4"}', values: 16x60}
      - {series: 'sidelane_control_pool_used_addresses{network="b",family="IPv4"}', values: 14x60}
    alert_rule_test:
      - {alertname: SidelanePoolFilling, eval_time: 0m, exp_alerts: []}
      - alertname: SidelanePoolFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, network: "a", family: "IPv4"}
            exp_annotations:
              summary: "The IPv4 pools of a are nearly used up. Add to its vipPools."
  - interval: 1m
    input_series:
      - {series: 'sidelane_service_limited_flows_total{service_name="a"}', values: 0+60x60}
      - {series: 'sidelane_service_limited_flows_total{service_name="b"}', values: 7x60}
    alert_rule_test:
      - {alertname: SidelaneServiceLimited, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneServiceLimited
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, service_name: "a"}
            exp_annotations:
              summary: "Service a refuses new flows. `sidelane show drops` says by which limit."
  - interval: 1m
    input_series:
      - {series: 'sidelane_service_connections{service_name="a"}', values: 95x60}
      - {series: 'sidelane_service_connection_limit{service_name="a"}', values: 100x60}
      - {series: 'sidelane_service_connections{service_name="b"}', values: 95x60}
      - {series: 'sidelane_quota_connections{network="n",quota="a"}', values: 95x60}
      - {series: 'sidelane_quota_connection_limit{network="n",quota="a"}', values: 100x60}
      - {series: 'sidelane_quota_connections{network="n",quota="b"}', values: 85x60}
      - {series: 'sidelane_quota_connection_limit{network="n",quota="b"}', values: 100x60}
    alert_rule_test:
      - {alertname: SidelaneLimitNear, eval_time: 0m, exp_alerts: []}
      - alertname: SidelaneLimitNear
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, service_name: "a"}
            exp_annotations:
              summary: "Service a has nearly as many flows as its `limits` allow."
      - alertname: SidelaneQuotaFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, network: "n", quota: "a"}
            exp_annotations:
              summary: "The quota a on n is nearly used up."
