# A Batch run is tried as often as its retries allow.
nodes: [a]
---
broken: [v1]
---
kind: Job
metadata: {name: migrate}
spec:
  type: Batch
  retries: 2
  tasks: [{name: t, command: [v1]}]
---
pass: 60
