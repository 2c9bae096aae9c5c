# Dumps every database each night, and keeps the last seven dumps. `berth run job/postgres-backup --wait` takes one now.
# Put the volume on other storage than the database's, if you have any.
apiVersion: berth.dev/v1
kind: Volume
metadata: {name: postgres-backups}
spec: {plugin: local, capacity: 10Gi, owner: "999:999"}
---
apiVersion: berth.dev/v1
kind: Job
metadata: {name: postgres-backup}
spec:
  type: Batch
  schedule: {cron: "0 3 * * *"}
  tasks:
    - name: dump
      image: postgres:17
      user: "999:999"
      command:
        - bash
        - -c
        - |
          set -euo pipefail
          cd /backups
          # A dump gets its name, and old ones go, only once it is whole and on disk.
          pg_dumpall | gzip > unfinished
          sync unfinished
          mv unfinished "$(date -u +%Y%m%dT%H%M%SZ).sql.gz"
          printf '%s\n' *.sql.gz | head -n -7 | xargs -r rm --
      env:
        PGHOST: postgres.$(BERTH_NAMESPACE).berth
        PGUSER: postgres
      secretEnv:
        PGPASSWORD: {secret: postgres, key: password}
      mounts:
        - {volume: postgres-backups, path: /backups}
