# Prometheus rules for Berth. They assume that one Prometheus scrapes one cluster.
# Every controller reports the same records, so each rule takes the highest reading.
groups:
  - name: berth
    rules:
      - alert: BerthHasNoLeader
        expr: max(berth_leader) < 1 or absent(berth_leader)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No controller leads, so nothing is placed, attached or replaced.

      - alert: BerthStoreIsFailing
        expr: sum(rate(berth_store_commit_duration_seconds_count{outcome="error"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Writes to the store fail. Check its disk, or etcd's quorum and quota.

      - alert: BerthNodeIsLost
        expr: max(berth_records_not_ready{kind="Node", reason=~"NodeLost|MassSilence"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes are silent, and may hold volumes. Run `berth get nodes`."

      - alert: BerthPluginIsDegraded
        expr: max by (name, service) (berth_plugin_instances_expected - berth_plugin_instances_healthy) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} {{ $labels.service }} instances are not healthy. Run `berth why plugin/{{ $labels.name }}`."

      - alert: BerthJobIsShortOfCopies
        expr: max by (namespace, name) (berth_job_copies_desired{type!="Batch"} - berth_job_copies_ready) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} copies are not ready. Run `berth why -n {{ $labels.namespace }} job/{{ $labels.name }}`."

      - alert: BerthAttachmentIsStuck
        expr: max by (reason) (berth_records_not_ready{kind="Attachment"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} attachments wait with {{ $labels.reason }}. Run `berth get attachments -A`."

      - alert: BerthVolumeIsNearlyFull
        expr: >-
          max by (namespace, name) (berth_volume_used_bytes / (berth_volume_size_bytes > 0)) > 0.9
          or max by (namespace, name) (berth_volume_used_inodes / (berth_volume_size_inodes > 0)) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The volume {{ $labels.namespace }}/{{ $labels.name }} is over 90% full. Raise its capacity."
