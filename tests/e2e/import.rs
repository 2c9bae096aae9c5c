//! `berth import`: a file of each kind is converted, applied and run.

use std::fs;

use crate::support::image::Image;
use crate::support::records::assert_says;
use crate::support::site::{Site, until};

/// `berth apply` must first say what the file is.
fn import_and_apply(site: &Site, files: &[(&str, &str, &str)]) {
    let mut command = vec!["import", "--plugin", "disks", "--capacity", "8Mi"];
    for (name, text, kind) in files {
        fs::write(site.path(name), text).unwrap();
        assert_says(&site.refuses(&["apply", "-f", name], "berth import"), &[kind]);
        command.push(name);
    }
    let output = site.command(&command).output().unwrap();
    let [manifests, notes] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success() && !notes.contains("lost:"), "{notes}");
    assert!(notes.lines().all(|note| manifests.contains(&format!("# {note}\n"))), "{notes}");
    fs::write(site.path("imported.yaml"), manifests).unwrap();
    site.run("apply --wait --timeout 60s -f imported.yaml");
}

#[test]
fn a_nomad_plugin_volume_and_job_run() {
    let site = Site::cluster(&["a"]);
    let plugin = r#"job "disks" {
  type = "system"
  group "plugin" {
    task "plugin" {
      driver = "raw_exec"
      config {
        command = "sh"
        args    = ["-c", "exec berth csi-local --pool $SITE/pool"]
      }
      env { SITE = "FOLDER" }
      csi_plugin {
        id   = "disks"
        type = "monolith"
      }
    }
  }
}
"#;
    let volume = "id = \"data\"\ntype = \"csi\"\nplugin_id = \"disks\"\ncapacity_min = \"32MiB\"\nparameters {\n  \"backing\" =  \"folder\"\n}\n";
    let job = r#"job "db" {
  datacenters = ["dc1"]
  group "db" {
    volume "data" {
      type   = "csi"
      source = "data"
    }
    task "main" {
      driver = "raw_exec"
      config {
        command = "sh"
        args    = ["-c", "cat local/greeting > data/seen; echo ${node.unique.name} >> data/seen; exec sleep 600"]
      }
      template {
        destination = "local/greeting"
        data        = <<-END
          hello
        END
      }
      volume_mount {
        volume      = "data"
        destination = "data"
      }
    }
  }
}
"#;
    let plugin = plugin.replace("FOLDER", &site.path(""));
    import_and_apply(
        &site,
        &[
            ("plugin.nomad", &plugin, "a Nomad job"),
            ("volume.hcl", volume, "a Nomad volume"),
            ("db.nomad", job, "a Nomad job"),
        ],
    );
    until("it has written", || site.inside("job/db", "cat data/seen || true") == "hello\na\n");
}

#[test]
#[ignore = "needs docker"]
fn needs_docker_a_compose_file_and_a_stateful_set_run() {
    let image = Image::busybox();
    let site = Site::with_disks(&["a"], &[]);
    let compose = "services:
  cache:
    image: IMAGE
    command: sh -c 'echo $$GREETING > /data/seen; exec sleep 600'
    environment: {GREETING: hello}
    volumes: ['store:/data']
    stop_grace_period: 0s
    healthcheck: {test: test -s /data/seen, interval: 1s}
volumes:
  store:
";
    let kubernetes = "apiVersion: v1
kind: Secret
metadata: {name: keys}
stringData: {password: swordfish}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      terminationGracePeriodSeconds: 0
      containers:
        - name: main
          image: IMAGE
          command: [sh, -c, 'echo $POD $(cat /keys/password) > /data/seen; exec sleep 600']
          env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          volumeMounts: [{name: data, mountPath: /data}, {name: keys, mountPath: /keys}]
          readinessProbe: {exec: {command: [test, -s, /data/seen]}}
      volumes: [{name: keys, secret: {secretName: keys}}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 8Mi}}}
";
    let [compose, kubernetes] = [compose, kubernetes].map(|text| text.replace("IMAGE", &image.name));
    import_and_apply(&site, &[("compose.yaml", &compose, "a Compose file"), ("db.yaml", &kubernetes, "Kubernetes")]);
    assert_eq!(["job/cache", "job/db"].map(|job| site.inside(job, "cat /data/seen")), ["hello\n", "db-0 swordfish\n"]);
    drop(site);
}
