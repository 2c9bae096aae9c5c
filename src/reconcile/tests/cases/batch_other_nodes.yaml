# A Batch allocation that never started is tried on each other node first.
nodes: [a, b, c]
---
broken: [v1]
---
kind: Job
metadata: {name: backup}
spec:
  type: Batch
  retries: 3
  tasks: [{name: t, command: [v1]}]
---
pass: 10
