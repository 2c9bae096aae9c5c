# PostgreSQL on a volume that is backed up every night. Clients connect to postgres.default.berth.
#
# It needs Docker or Podman, a plugin named `local` (or edit `plugin`), and a password:
#   berth create secret postgres --from-file password=./password.txt
#
#   berth move volume/postgres-data-0 --to-node NODE            takes it to another machine
#   berth backup volume/postgres-data-0 --to offsite            takes a backup now
#   berth restore volume/postgres-data-0 --from backup/NAME     goes back to one that `berth get backups` lists
apiVersion: berth.dev/v1
kind: Job
metadata: {name: postgres}
spec:
  volumeTemplates:
    # Becomes the Volume postgres-data-0, which outlives the Job. Raise `capacity` to grow it.
    - name: data
      spec:
        plugin: local
        capacity: 10Gi
        owner: "999:999"
        backups:
          repository: offsite
          cron: "0 3 * * *"
          keep: {last: 3, daily: 7, weekly: 4}
          verify: "0 5 * * 0"
  tasks:
    - name: postgres
      image: postgres:17
      user: "999:999"
      env:
        # initdb wants an empty folder, and a volume's root may hold lost+found.
        PGDATA: /var/lib/postgresql/data/cluster
      secretEnv:
        POSTGRES_PASSWORD: {secret: postgres, key: password}
      mounts:
        - {template: data, path: /var/lib/postgresql/data}
      ports:
        - {name: sql, port: 5432}
      resources: {memory: 1Gi}
      shmSize: 256Mi
      # Over TCP, since the image's first start runs a temporary server on its socket alone.
      readiness: {command: [pg_isready, --host, 127.0.0.1]}
      # PostgreSQL recovers from any snapshot of one volume. A checkpoint just before it makes that recovery short.
      quiesce: {before: [psql, --username, postgres, --command, CHECKPOINT], timeout: 2m}
      # A fast shutdown: it ends the sessions and writes a checkpoint.
      stopSignal: SIGINT
      stopTimeout: 2m
