# PostgreSQL on a volume that follows it from node to node. Clients connect to postgres.default.berth.
#
# It needs Docker or Podman, a plugin named `local` (or edit `plugin` in both files), and a password:
#   berth create secret postgres --from-file password=./password.txt
apiVersion: berth.dev/v1
kind: Job
metadata: {name: postgres}
spec:
  volumeTemplates:
    # Becomes the Volume postgres-data-0, which outlives the Job. Raise `capacity` to grow it.
    - name: data
      spec: {plugin: local, capacity: 10Gi, owner: "999:999"}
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
      # A fast shutdown: it ends the sessions and writes a checkpoint.
      stopSignal: SIGINT
      stopTimeout: 2m
