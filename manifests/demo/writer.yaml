# Appends a numbered line to the volume every two seconds. Drain its node, and the count carries on elsewhere.
apiVersion: berth.dev/v1
kind: Job
metadata:
  name: writer
spec:
  count: 1
  tasks:
    - name: writer
      command:
        - /bin/sh
        - -c
        - |
          set -e
          touch data/journal.txt
          count=$(wc -l < data/journal.txt)
          while true; do
            count=$((count + 1))
            echo "line $count, written on $BERTH_NODE" | tee -a data/journal.txt
            sleep 2
          done
      mounts:
        - {volume: journal, path: data}
