//! Container images made from this machine's files.

use std::net::Ipv4Addr;
use std::process::Command;

/// Dropping it removes the image, so make it before whatever runs it.
pub struct Image {
    pub name: String,
}

/// `$1` is the image's name; programs that follow are put at its root, with their libraries.
const IMPORT: &str = r#"
    set -e; name=$1; shift
    mkdir bin etc; cp "$(command -v busybox)" bin
    for applet in $(busybox --list); do [ -e "bin/$applet" ] || ln -s busybox "bin/$applet"; done
    for program; do
        cp "$program" .; ln -s "/${program##*/}" bin
        ldd "$program" | grep -o '/[^ ]*' | xargs -r cp --parents -L -t .
    done
    chmod 755 .; tar c . | docker import - "$name""#;

impl Image {
    pub fn busybox() -> Self {
        Self::import(&[])
    }

    /// It has `/berth` too.
    pub fn with_berth() -> Self {
        Self::import(&[env!("CARGO_BIN_EXE_berth")])
    }

    /// It has restic on its `PATH`. That needs a loader although `ldd` names none, so another program brings one.
    pub fn with_restic() -> Self {
        Self::import(&[&super::data::installed("restic")[0].to_string_lossy(), "/usr/bin/getent"])
    }

    fn import(programs: &[&str]) -> Self {
        let image = Self::named("berth-test");
        let folder = tempfile::tempdir().unwrap();
        succeed(Command::new("sh").args(["-c", IMPORT, "sh", &image.name]).args(programs).current_dir(&folder));
        image
    }

    fn named(repository: &str) -> Self {
        Self { name: format!("{repository}:{:x}", fastrand::u64(..)) }
    }

    pub fn retagged(&self) -> Self {
        let copy = Self::named("berth-test");
        docker(&["tag", &self.name, &copy.name]);
        copy
    }

    /// Pushes as `reader` with the password `sesame`, and leaves the new name only in the registry.
    pub fn pushed(&self, registry: &str, config: &str) -> Self {
        let copy = Self::named(&format!("{registry}/private"));
        docker(&["tag", &self.name, &copy.name]);
        docker(&["--config", config, "login", "--username", "reader", "--password", "sesame", registry]);
        docker(&["--config", config, "push", &copy.name]);
        docker(&["rmi", &copy.name]);
        copy
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["rmi", "--force", &self.name]).output();
    }
}

/// This machine's address on the engine's default network.
pub fn bridge_address() -> String {
    let subnets = docker(&["network", "inspect", "bridge", "--format", "{{(index .IPAM.Config 0).Subnet}}"]);
    let network: Ipv4Addr = subnets.split('/').next().unwrap().parse().unwrap();
    Ipv4Addr::from_bits(network.to_bits() + 1).to_string()
}

fn docker(arguments: &[&str]) -> String {
    succeed(Command::new("docker").args(arguments))
}

fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
