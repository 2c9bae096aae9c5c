# Teaches kustomize where Berth's records name images and each other. List it under `configurations:`.
images:
  - {kind: Job, group: berth.dev, path: spec/tasks/image}
  - {kind: Repository, group: berth.dev, path: spec/image}

nameReference:
  # kustomize cannot look below keys that the user has chosen, so it cannot follow `secretEnv`. Use `envFrom`.
  - kind: Secret
    group: berth.dev
    fieldSpecs:
      - {kind: Job, group: berth.dev, path: spec/tasks/envFrom/secret}
      - {kind: Job, group: berth.dev, path: spec/tasks/files/secret}
      - {kind: Job, group: berth.dev, path: spec/tasks/pullSecret}
      - {kind: Job, group: berth.dev, path: spec/volumeTemplates/spec/secret}
      - {kind: Job, group: berth.dev, path: spec/volumeTemplates/spec/nodeSecret}
      - {kind: Volume, group: berth.dev, path: spec/secret}
      - {kind: Volume, group: berth.dev, path: spec/nodeSecret}
      - {kind: Snapshot, group: berth.dev, path: spec/secret}
  - kind: Volume
    group: berth.dev
    fieldSpecs:
      - {kind: Job, group: berth.dev, path: spec/tasks/mounts/volume}
      - {kind: Job, group: berth.dev, path: spec/volumeTemplates/spec/source/volume}
      - {kind: Volume, group: berth.dev, path: spec/source/volume}
      - {kind: Snapshot, group: berth.dev, path: spec/volume}
      - {kind: Backup, group: berth.dev, path: spec/volume}
      - {kind: Transfer, group: berth.dev, path: spec/volume}
  - kind: Snapshot
    group: berth.dev
    fieldSpecs:
      - {kind: Job, group: berth.dev, path: spec/volumeTemplates/spec/source/snapshot}
      - {kind: Volume, group: berth.dev, path: spec/source/snapshot}
      - {kind: Transfer, group: berth.dev, path: spec/from/snapshot}
  - kind: Backup
    group: berth.dev
    fieldSpecs:
      - {kind: Job, group: berth.dev, path: spec/volumeTemplates/spec/source/backup}
      - {kind: Volume, group: berth.dev, path: spec/source/backup}
      - {kind: Transfer, group: berth.dev, path: spec/from/backup}
  - kind: Plugin
    group: berth.dev
    fieldSpecs:
      - {kind: Job, group: berth.dev, path: spec/tasks/csiPlugin/name}
      - {kind: Job, group: berth.dev, path: spec/volumeTemplates/spec/plugin}
      - {kind: Volume, group: berth.dev, path: spec/plugin}
      - {kind: Snapshot, group: berth.dev, path: spec/plugin}
      - {kind: Transfer, group: berth.dev, path: spec/to/plugin}
  - kind: Repository
    group: berth.dev
    fieldSpecs:
      - {kind: Job, group: berth.dev, path: spec/volumeTemplates/spec/backups/repository}
      - {kind: Volume, group: berth.dev, path: spec/backups/repository}
      - {kind: Backup, group: berth.dev, path: spec/repository}
