//! The commands in the README and the tutorial work as written, and the manual's manifests and links are sound.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;

use crate::support::site::{Site, until};
use crate::support::switch::Switches;

/// The tutorial needs etcd from this heading on.
const SURVIVING: &str = "## Survive the loss of any one";

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn pages() -> Vec<(PathBuf, String)> {
    let manual = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = manual.chain([root().join("README.md")]).filter(|path| path.extension().is_some_and(|it| it == "md"));
    pages.filter_map(|path| Some((path.clone(), fs::read_to_string(path).ok()?))).collect()
}

fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// One for each line, with its continuations and its here-document.
fn commands(page: &str) -> Vec<String> {
    let mut lines = blocks(page, "sh").flat_map(str::lines);
    let mut commands = Vec::new();
    while let Some(first) = lines.next() {
        let mut command = first.to_owned();
        while command.ends_with('\\') || first.ends_with("<<'END'") && !command.ends_with("\nEND") {
            command = format!("{command}\n{}", lines.next().unwrap());
        }
        commands.push(command);
    }
    commands
}

/// Someone who types a page's commands in a checkout, with a terminal for each that does not return. Every machine is
/// this one, so addresses become loopback, and folders the site's.
struct Reader {
    site: Site,
    /// The variables that earlier commands have set.
    variables: String,
    has_dev: bool,
    /// All that the commands have printed.
    transcript: String,
}

impl Reader {
    fn new() -> Self {
        let site = Site::new();
        fs::create_dir(site.path("bin")).unwrap();
        symlink(env!("CARGO_BIN_EXE_berth"), site.path("bin/berth")).unwrap();
        symlink(root().join("manifests"), site.path("manifests")).unwrap();
        Self { site, variables: String::new(), has_dev: false, transcript: String::new() }
    }

    fn shell(&self, command: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("{}{command}", self.variables)]).current_dir(self.site.path(""));
        shell.env("PATH", format!("{}:{}", self.site.path("bin"), std::env::var("PATH").unwrap()));
        shell.env("XDG_DATA_HOME", self.site.path("home")).env_remove("BERTH_CONFIG");
        shell
    }

    fn run(&mut self, command: &str) -> String {
        let output = self.shell(command).output().unwrap();
        let text = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        assert!(output.status.success(), "{command}\n{}", text.concat());
        self.transcript += &text[0];
        text[0].clone()
    }

    fn start(&mut self, name: &str, command: &str, sign: &str) {
        self.site.spawn(name, &mut self.shell(&format!("exec {command}")));
        until(&format!("`{command}` prints {sign:?}"), || {
            let log = self.site.log(name);
            !log.is_empty() && log.contains(sign)
        });
    }

    fn stop_dev(&mut self) {
        if std::mem::take(&mut self.has_dev) {
            assert!(self.site.end("dev", Signal::INT).success(), "{}", self.site.log("dev"));
        }
    }

    /// The controller of another machine gets a folder and ports of its own. That of `a` takes the place of the last.
    fn start_controller(&mut self, command: &str) {
        let host = ["10.0.0.2:7443", "10.0.0.3:7443"].into_iter().find(|host| command.contains(host));
        let name = host.map_or("controller".into(), |host| format!("controller-{}", &host[7..8]));
        let mut command = format!("{command} {}", self.site.member_ports(&name).join(" "));
        if let Some(host) = host {
            let own = self.site.address(&name);
            command = command
                .replace(host, &own)
                .replace(&format!("--listen {}", self.site.address("controller")), &format!("--listen {own}"))
                .replace(&format!("{} ", self.site.path("berth")), &format!("{} ", self.site.path(&name)));
        }
        if self.site.is_running(&name) {
            assert!(self.site.end(&name, Signal::INT).success());
        }
        self.site.spawn(&name, &mut self.shell(&format!("exec {command}")));
        self.site.await_port(&name);
    }

    fn types(&mut self, written: &str) {
        let address = self.site.address("controller");
        let command = written
            .replace("cargo run --", "berth")
            .replace("0.0.0.0:7443", &address)
            .replace("10.0.0.1:7443", &address)
            .replace("/etc/berth/", "/var/lib/berth/")
            .replace("/var/lib/", &self.site.path(""));
        let command = if command.contains('\n') { &command } else { command.split(" #").next().unwrap().trim_end() };
        match command.split_whitespace().collect::<Vec<_>>()[..] {
            ["berth", "dev", ..] => {
                self.start("dev", &format!("{command} --listen 127.0.0.1:0"), "In another terminal");
                self.has_dev = true;
            }
            ["berth", "controller", ..] => {
                self.stop_dev();
                self.start_controller(command);
            }
            ["berth", "agent", "--name", name, ..] => {
                let command = command.replace("berth-agent", name) + " --address 127.0.0.1 --dns off";
                self.site.spawn(name, &mut self.shell(&format!("exec {command}")));
                self.site.kubeconfig = self.site.path("berth/kubeconfig").into();
                self.site.ready(&format!("node/{name}"));
            }
            ["berth", "ui", ..] | ["berth", .., "-f" | "-w"] => {
                let name = format!("terminal-{}", self.transcript.len());
                self.start(&name, command, "\n");
                self.transcript += &self.site.log(&name);
                self.site.end(&name, Signal::INT);
            }
            ["berth", ..] => drop(self.run(command)),
            ["export", path] if path.starts_with("PATH=") => {}
            ["export", ..] => self.variables += &format!("{command}\n"),
            // Building, installing and testing are not for a test to do.
            [] | ["#", ..] | ["cargo" | "git" | "cd" | "sudo" | "alias", ..] => {}
            [script, ..] if script.starts_with("hack/") => assert!(root().join(script).is_file(), "{script}"),
            [first, ..] => {
                let (name, _) = first.split_once("=$(").unwrap_or_else(|| panic!("cannot try: {written}"));
                let value = self.run(&format!("{command}; printf %s \"${name}\""));
                self.variables += &format!("{name}='{value}'\n");
            }
        }
    }

    fn follows(page: &str) -> Self {
        let mut reader = Self::new();
        commands(page).iter().for_each(|command| reader.types(command));
        reader.stop_dev();
        reader
    }
}

fn read(page: &str) -> String {
    fs::read_to_string(root().join(page)).unwrap()
}

#[test]
fn the_tutorials_commands_do_what_it_says() {
    let transcript = Reader::follows(read("docs/tutorial.md").split_once(SURVIVING).unwrap().0).transcript;
    let mut rest = transcript.as_str();
    for seen in ["3/3", " drained", "2/2", "notes-data-1", "started on", "job/reader  ", "started on", "writer-0-"] {
        rest = rest.split_once(seen).unwrap_or_else(|| panic!("no {seen:?} in its turn:\n{transcript}")).1;
    }
}

/// A pool that all the nodes see stands in for the NFS server, and a switch for the watchdogs, which would be this
/// machine's. The lab has both for real.
#[test]
#[ignore = "needs etcd"]
fn needs_etcd_the_tutorials_three_machines_survive_the_loss_of_any_one() {
    let tutorial = read("docs/tutorial.md");
    let (before, last_part) = tutorial.split_once(SURVIVING).unwrap();
    let mut reader = Reader::follows(before.split_once("## Three machines").unwrap().1);
    let switches = Switches::install(reader.site.path("switches"));
    let command = format!("[berth, csi-local, --pool, {}]", reader.site.path("share"));
    let task = format!("{{name: plugin, command: {command}, csiPlugin: {{name: nfs, type: Monolith}}}}");
    let driver = reader
        .site
        .write_manifest(&format!("kind: Job\nmetadata: {{name: nfs}}\nspec: {{type: System, tasks: [{task}]}}"));
    fs::rename(reader.site.path(driver), reader.site.path("nfs.yaml")).unwrap();
    let last_part = last_part.replace("watchdog: {device: /dev/watchdog}", &format!("power: {}", switches.power()));
    assert!(!last_part.contains("watchdog: {"));
    commands(&last_part).iter().for_each(|command| reader.types(command));

    let site = &mut reader.site;
    let mut machines = vec![("a", "controller"), ("b", "controller-2"), ("c", "controller-3")];
    let holder = |site: &Site| site.get("volume/shared")["status"]["nodes"][0].as_str().map(str::to_owned);
    while !machines.is_empty() {
        site.controllers_read(&["Ready"; 3]);
        site.ready("job/keeper");
        let held = holder(site).unwrap();
        let (node, controller) = machines.remove(machines.iter().position(|it| it.0 == held).unwrap_or(0));
        site.end(controller, Signal::KILL);
        site.power_off(node);
        switches.set(node, false);
        until("the job runs on another machine", || {
            let starts = site.attempt(&["exec", "job/keeper", "--", "cat", "data/starts"]).unwrap_or_default();
            starts.lines().last().is_some_and(|last| last != node) && starts.contains(&held)
        });
        switches.set(node, true);
        site.start_again(controller);
        site.start_again(node);
        until("the node is back", || site.attempt(&["wait", "--for=condition=Ready", "nodes", "--all"]).is_ok());
    }
}

#[test]
fn the_readmes_commands_work() {
    assert!(!Reader::follows(&read("README.md")).transcript.is_empty());
}

#[test]
fn the_manifests_in_the_manual_are_valid() {
    let site = Site::new();
    let mut checked = 0;
    for (path, page) in pages() {
        for manifest in blocks(&page, "yaml").filter(|block| block.starts_with("apiVersion: berth.dev/v1")) {
            fs::write(site.path("example.yaml"), manifest).unwrap();
            site.attempt(&["validate", "-f", "example.yaml"]).unwrap_or_else(|error| panic!("{path:?}: {error}"));
            checked += 1;
        }
    }
    assert!(checked > 0);
}

/// As GitHub makes them of headings.
fn anchors(page: &str) -> Vec<String> {
    let headings = page.lines().filter(|line| line.starts_with('#')).map(|line| line.trim_start_matches(['#', ' ']));
    let is_kept = |c: &char| c.is_alphanumeric() || " -_".contains(*c);
    headings
        .map(|heading| heading.to_lowercase().chars().filter(is_kept).collect::<String>().replace(' ', "-"))
        .collect()
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let mut broken = Vec::new();
    for (path, page) in pages() {
        let prose: String = page.split("```").step_by(2).collect();
        let links = prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_anchor = || anchors(&fs::read_to_string(&target).unwrap()).iter().any(|known| known == anchor);
            if !target.exists() || !anchor.is_empty() && !has_anchor() {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
