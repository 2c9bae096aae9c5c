//! A fence agent for tests, and the power switches that it works.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use serde_json::{Value, json};

/// It only asks for a change of power. The test makes that change, and then says so with [`Switches::set`].
const FENCE_AGENT: &str = r#"#!/bin/sh
cd "$(dirname "$0")"
input=$(cat)
printf '%s\n' "$input" >> input
{ echo "$@"; env; } >> surroundings
eval "$(printf '%s\n' "$input" | grep -E '^(action|plug|password)=[a-z0-9]+$')"
if [ -e password ] && [ "$password" != "$(cat password)" ]; then
  echo "Login with $password has failed" >&2
  exit 1
fi
case $action in
  off) [ -e "off-$plug" ] || touch "asked-off-$plug"; until [ -e "off-$plug" ]; do sleep 0.05; done ;;
  on) [ ! -e "off-$plug" ] || touch "asked-on-$plug"; while [ -e "off-$plug" ]; do sleep 0.05; done ;;
  status) [ ! -e "off-$plug" ] || exit 2 ;;
esac
"#;

pub struct Switches(PathBuf);

impl Switches {
    pub fn install(folder: impl Into<PathBuf>) -> Self {
        let folder = folder.into();
        fs::create_dir(&folder).unwrap();
        // A file that this process writes could still be open in a child that it has forked, and so refuse to run.
        fs::write(folder.join("source"), FENCE_AGENT).unwrap();
        fs::set_permissions(folder.join("source"), PermissionsExt::from_mode(0o755)).unwrap();
        assert!(
            std::process::Command::new("cp")
                .args(["source", "fence_test"])
                .current_dir(&folder)
                .status()
                .unwrap()
                .success()
        );
        Self(folder)
    }

    /// A FencePolicy's `power`.
    pub fn power(&self) -> Value {
        json!({"command": [self.0.join("fence_test")], "options": {"plug": "$(BERTH_NODE)"}})
    }

    pub fn require_password(&self, password: &str) {
        fs::write(self.0.join("password"), password).unwrap();
    }

    /// Whether `off` or `on` has been asked for since the last time that this said so.
    pub fn take_request(&self, action: &str, node: &str) -> bool {
        fs::remove_file(self.0.join(format!("asked-{action}-{node}"))).is_ok()
    }

    pub fn is_off(&self, node: &str) -> bool {
        self.0.join(format!("off-{node}")).exists()
    }

    pub fn set(&self, node: &str, is_on: bool) {
        let mark = self.0.join(format!("off-{node}"));
        if is_on { fs::remove_file(mark) } else { fs::write(mark, "") }.unwrap();
    }

    /// All that the fence agent has read on its standard input.
    pub fn input(&self) -> String {
        fs::read_to_string(self.0.join("input")).unwrap_or_default()
    }

    /// Its arguments and variables.
    pub fn surroundings(&self) -> String {
        fs::read_to_string(self.0.join("surroundings")).unwrap_or_default()
    }
}
