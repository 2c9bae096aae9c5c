# Where the backups go. Put in your own bucket, or the path of a folder that every node sees.
#
# It needs restic on the nodes, and a Secret. Keep a copy of the password away from the cluster, because the backups
# cannot be read without it:
#   berth create secret backup-keys --from-file RESTIC_PASSWORD=./restic-password.txt \
#     --from-file AWS_ACCESS_KEY_ID=./key-id.txt --from-file AWS_SECRET_ACCESS_KEY=./key.txt
apiVersion: berth.dev/v1
kind: Repository
metadata: {name: offsite}
spec:
  url: s3:https://s3.example.com/backups
  secret: default/backup-keys
  records: {cron: "30 3 * * *", keep: {daily: 7}}
