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

      - alert: BerthCannotCompactEtcd
        expr: max(berth_store_compaction_refused) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: etcd refuses to discard its history, and will reach its quota. Give Berth's etcd user the root role.

      - alert: BerthNodeIsLost
        expr: max(berth_records_not_ready{kind="Node", reason=~"NodeLost|MassSilence"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes are silent, and may hold volumes. Run `berth get nodes`."

      - alert: BerthCannotFence
        expr: max by (reason) (berth_records_not_ready{kind="FencePolicy"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A lost node would wait for a person: {{ $labels.reason }}. Run `berth get fencepolicies -o wide`."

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

      # A file system of more than twice the volume's capacity is storage that it shares, such as a whole NFS export.
      - alert: BerthVolumeIsNearlyFull
        expr: >-
          (max by (namespace, name) (berth_volume_used_bytes / (berth_volume_size_bytes > 0)) > 0.9
          or max by (namespace, name) (berth_volume_used_inodes / (berth_volume_size_inodes > 0)) > 0.9)
          unless max by (namespace, name) (berth_volume_size_bytes / berth_volume_capacity_bytes) > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The volume {{ $labels.namespace }}/{{ $labels.name }} is over 90% full. Raise its capacity."

      - alert: BerthSharedStorageIsNearlyFull
        expr: >-
          count(max by (namespace, name) (berth_volume_used_bytes / (berth_volume_size_bytes > 0)) > 0.9
          and max by (namespace, name) (berth_volume_size_bytes / berth_volume_capacity_bytes) > 2)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} volumes share storage that is over 90% full. Free some of it, or enlarge it."

      - alert: BerthAgentIsFailing
        expr: max(berth_records_not_ready{kind="Node", reason="AgentFailing"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes are heard but cannot do their work, as when a disk is full. Run `berth get nodes -o wide`."

      - alert: BerthVolumeIsUnreachable
        expr: max(berth_records_not_ready{kind="Volume", reason="Unreachable"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "No node in service can reach {{ $value }} volumes. Run `berth get volumes -A`."

      # The reasons are added up, so that a mount which goes from one to another does not start the wait again.
      - alert: BerthMountIsBad
        expr: sum(max by (reason) (berth_records_not_ready{kind="Volume", reason=~"MountDead|MountHung|MountReadOnly"})) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} volumes have a mount that is dead, hung or read-only. Run `berth get volumes -A`."

      # The deadline follows from each volume's own schedule, and exists before its first good snapshot too.
      - alert: BerthSnapshotIsTooOld
        expr: time() - max by (namespace, name) (berth_volume_snapshot_deadline_timestamp_seconds) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            A good scheduled snapshot is {{ $value | humanizeDuration }} late.
            Run `berth why -n {{ $labels.namespace }} volume/{{ $labels.name }}`.

      - alert: BerthBackupIsTooOld
        expr: time() - max by (namespace, name) (berth_volume_backup_deadline_timestamp_seconds) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: >-
            A good scheduled backup is {{ $value | humanizeDuration }} late.
            Run `berth why -n {{ $labels.namespace }} volume/{{ $labels.name }}`.

      - alert: BerthBackupsAreFailing
        expr: sum(max by (reason) (berth_conditions_false{kind="Volume", condition="BackedUp"})) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The last backup or verification of {{ $value }} volumes has failed. Run `berth get volumes -A`."

      - alert: BerthRepositoryIsFailing
        expr: sum(max by (reason) (berth_records_not_ready{kind="Repository"})) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} repositories cannot be listed, pruned or given the records. Run `berth get repositories`."

      - alert: BerthScheduledRunsAreSkipped
        expr: max(berth_conditions_false{kind="Job", condition="OnSchedule"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} jobs skip scheduled runs, because an earlier run has not ended. Run `berth get jobs -A`."

      # CSI does not report a pool's size, so the most that was free in the last 30 days stands in for it.
      - alert: BerthPoolIsNearlyFull
        expr: >-
          max by (name, topology, parameters) (berth_pool_free_bytes) < 2^30
          or max by (name, topology, parameters) (berth_pool_free_bytes)
          < 0.1 * max by (name, topology, parameters) (max_over_time(berth_pool_free_bytes[30d]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A pool has {{ $value | humanize1024 }}B free. Run `berth describe plugin/{{ $labels.name }}`."
