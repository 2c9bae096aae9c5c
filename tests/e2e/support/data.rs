//! A cluster whose nodes each have disks of their own, and ways to see what is on them.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use super::cluster::{CONTROLLER, text};
use super::records::{mounting, with};
use super::s3;
use super::site::{Site, until};

pub const PASSWORD: &str = "password-of-the-repository";

/// Makes one of each thing that a copy could get wrong.
pub const ODD_FILES: &str = r#"
cd data
mkdir -p deep/er empty
echo text > 'deep/er/a name with spaces'; echo odd > "$(printf 'line\nbreak\377')"; echo dash > ./-rf
head -c 3000000 /dev/urandom > random; ln random hard-link
ln -s /nowhere dangling; ln -s deep/er relative; mkfifo pipe
truncate -s 40M holes; echo end >> holes
chown 1234:5678 random deep; chmod 2750 deep; chmod 4711 holes; chown -h 7:7 dangling
setfattr -n user.colour -v blue random; setfacl -m u:4321:r holes; setfacl -d -m g:99:rx empty
touch -d '2001-02-03 04:05:06.789' random
chown 999:998 .; chmod 710 ."#;

const INVENTORY: &str = r#"
cd data
stat -c '%u:%g %a' .
each() { find . -mindepth 1 "$@" -print0 | sort -z; }
each | xargs -0 stat -c '%N %F %u:%g %a %y %h'
each -type f | xargs -0 sha256sum
each ! -type l | xargs -0 getfattr -d -m '^user|^system.posix' -e hex"#;

/// Each different program of this name on the `PATH`, the first one first.
pub fn installed(program: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for folder in std::env::split_paths(&std::env::var_os("PATH").unwrap()) {
        let path = folder.join(program).canonicalize().ok();
        found.extend(path.filter(|path| !found.contains(path)));
    }
    assert!(!found.is_empty(), "{program} is not on PATH");
    found
}

impl Site {
    /// Each node has a pool of its own, under the Plugin `disks`.
    pub fn with_local_disks(nodes: &[&str]) -> Self {
        let mut site = Self::without_docker();
        nodes.iter().for_each(|node| site.agent_with_programs(node));
        site.local_plugin("disks", &["--per-node"]);
        site
    }

    /// Its workers find rsync and restic only in a folder of the node's own, where a test can replace them.
    pub fn agent_with_programs(&mut self, node: &str) {
        let folder = self.path(&format!("{node}-programs"));
        fs::create_dir(&folder).unwrap();
        for program in ["rsync", "restic"] {
            symlink(installed(program).remove(0), format!("{folder}/{program}")).unwrap();
        }
        self.variables.push(("PATH", folder));
        self.spawn_agent(node, CONTROLLER, &self.path(&format!("{CONTROLLER}/join-token")));
        self.variables.pop();
        self.ready(&format!("node/{node}"));
    }

    pub fn uninstall(&self, node: &str, program: &str) {
        fs::remove_file(self.path(&format!("{node}-programs/{program}"))).unwrap();
    }

    /// Has the shell run `script` first whenever the node runs the program. `$SITE` is the site's folder.
    pub fn wrap(&self, node: &str, program: &str, script: &str) {
        let real = installed(program).remove(0);
        let draft = self.path("wrapper");
        let body = format!("#!/bin/sh\nSITE={}\n(PATH=/usr/bin:/bin; {script})\nexec {real:?} \"$@\"\n", self.path(""));
        fs::write(self.path("wrapper.txt"), body).unwrap();
        // A file that this process has written may still be open in a child of another test, and could not be run.
        assert!(Command::new("cp").arg(self.path("wrapper.txt")).arg(&draft).status().unwrap().success());
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).unwrap();
        fs::rename(draft, self.path(&format!("{node}-programs/{program}"))).unwrap();
    }

    pub fn local_plugin(&self, name: &str, flags: &[&str]) {
        let command = [&["berth", "csi-local", "--reserve", "0"], flags].concat();
        let task = json!({"name": "plugin", "command": command, "csiPlugin": {"name": name, "type": "Monolith"}});
        self.job(name, task, json!({"type": "System"}));
        self.ready(&format!("job/{name}"));
        self.ready(&format!("plugin/{name}"));
    }

    /// A Volume of 64Mi on that node.
    pub fn volume_on(&self, name: &str, node: &str, more: Value) {
        let spec = json!({"capacity": "64Mi", "topology": [{"local.csi.berth.dev/node": node}]});
        self.volume(name, with(spec, more));
        self.ready(&format!("volume/{name}"));
    }

    /// The Job `db`, which holds the Volume `data` and does nothing.
    pub fn idle_database(&self, node: &str) {
        self.volume_on("data", node, json!({}));
        self.job("db", with(self.idler(""), mounting("data")), json!({}));
        self.running("db", 1);
    }

    /// Runs a script in a running task, such as that of `job/db`.
    #[track_caller]
    pub fn inside(&self, record: &str, script: &str) -> String {
        self.berth(&["exec", record, "--", "sh", "-ec", script])
    }

    /// All that must be alike in a copy of the task's volume.
    #[track_caller]
    pub fn inventory(&self, record: &str) -> String {
        self.inside(record, INVENTORY)
    }

    /// Runs a script at the top of a volume.
    #[track_caller]
    pub fn visit(&self, volume: &str, script: &str) -> String {
        self.berth(&["exec", &format!("volume/{volume}"), "--", "sh", "-ec", script])
    }

    /// Applies the Secret `keys` and the Repository `offsite`, and does not wait for it.
    pub fn repository(&self, url: &str, more: Value) {
        self.repository_password(PASSWORD);
        self.apply("Repository", "offsite", with(json!({"url": url, "secret": "default/keys"}), more));
    }

    pub fn repository_password(&self, password: &str) {
        let keys = json!({"RESTIC_PASSWORD": password, "AWS_ACCESS_KEY_ID": s3::ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": s3::SECRET_KEY});
        self.apply("Secret", "keys", json!({"data": keys}));
    }

    /// Runs plain restic on a repository in a folder.
    #[track_caller]
    pub fn restic(&self, url: &str, arguments: &[&str]) -> String {
        let mut restic = Command::new("restic");
        restic.args(["--no-cache", "--repo", url]).args(arguments).env("RESTIC_PASSWORD", PASSWORD);
        let output = restic.current_dir(self.path("")).output().unwrap();
        assert!(output.status.success(), "restic {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn names(&self, kinds: &str) -> Vec<String> {
        self.list(kinds).iter().map(|record| text(&record["metadata"]["name"])).collect()
    }

    /// Waits until there are only these Volumes, no Snapshot, and no other disk in the nodes' pools.
    #[track_caller]
    pub fn has_only(&self, volumes: &[&str]) {
        until(&format!("only {volumes:?} are left"), || {
            self.names("volumes") == volumes && self.names("snapshots").is_empty()
        });
        let script = "find . -maxdepth 6 -path '*/pool*' -name record.json | wc -l";
        let found = Command::new("sh").args(["-c", script]).current_dir(self.path("")).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&found.stdout).trim(), volumes.len().to_string(), "disks in the pools");
    }
}
