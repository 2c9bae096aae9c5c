# A required spread by label leaves an allocation unplaced.
nodes: ['a:r1', 'b:r1', 'c:r2']
---
kind: Job
metadata: {name: db}
spec:
  count: 3
  spread: {by: rack, required: true}
  tasks: [{name: t, command: [v1]}]
