//! A cluster of real processes on loopback, driven through the `berth` command.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::cloud::Cloud;
use super::remains;
use std::sync::mpsc;

/// Only a test that fails waits this long.
const DEADLINE: Duration = Duration::from_secs(60);

/// Asks until there is an answer.
#[track_caller]
pub fn found<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    found_within(DEADLINE, what, look)
}

#[track_caller]
pub fn found_within<T>(deadline: Duration, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    let mut pause = Duration::from_millis(5);
    loop {
        if let Some(answer) = look() {
            return answer;
        }
        assert!(start.elapsed() < deadline, "gave up waiting until {what}");
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    found(what, || holds().then_some(()));
}

/// Each daemon has a name, which is also that of its data folder.
///
/// Dropping the site ends them and their tasks, and fails the test if the test plugin saw a breach of CSI's rules.
pub struct Site {
    /// What commands use. It is the first controller's until a test changes it.
    pub kubeconfig: PathBuf,
    pub cloud: Cloud,
    /// The `berth` that commands and new daemons run. It is the one under test until a test changes it.
    pub program: OsString,
    /// Set for every `berth` that starts from now on.
    pub variables: Vec<(&'static str, String)>,
    daemons: BTreeMap<String, Child>,
    recipes: BTreeMap<String, Recipe>,
    /// Bound without listening: the daemon can take its port, and nobody else is given it while the daemon is down.
    ports: BTreeMap<String, TcpSocket>,
    folder: TempDir,
}

/// How a daemon was last started.
struct Recipe {
    program: OsString,
    arguments: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
}

impl Site {
    pub fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("berth-").tempdir().unwrap();
        let cloud = Cloud::open(&folder.path().join("cloud"));
        let (variables, daemons, recipes, ports) = Default::default();
        let program = env!("CARGO_BIN_EXE_berth").into();
        Self { kubeconfig: PathBuf::new(), cloud, program, variables, daemons, recipes, ports, folder }
    }

    pub fn path(&self, relative: &str) -> String {
        self.folder.path().join(relative).display().to_string()
    }

    /// The `host:port` that is kept for this name.
    pub fn address(&mut self, name: &str) -> String {
        let port = self.ports.entry(name.into()).or_insert_with(|| {
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_reuseaddr(true).unwrap();
            socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
            socket
        });
        port.local_addr().unwrap().to_string()
    }

    pub fn port(&mut self, name: &str) -> u16 {
        self.address(name).parse::<std::net::SocketAddr>().unwrap().port()
    }

    /// Starts a daemon, and does not wait for it.
    pub fn spawn(&mut self, name: &str, command: &mut Command) {
        let log = File::options().create(true).append(true).open(self.path(&format!("{name}.log"))).unwrap();
        let child = command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        assert!(self.daemons.insert(name.into(), child).is_none(), "{name} was already running");
        let arguments = command.get_args().map(Into::into).collect();
        let variables = command.get_envs().filter_map(|(name, value)| Some((name.into(), value?.into()))).collect();
        self.recipes.insert(name.into(), Recipe { program: command.get_program().into(), arguments, variables });
    }

    /// Starts a daemon that has ended as it was started before, and does not wait for it.
    pub fn start_again(&mut self, name: &str) {
        let Recipe { program, arguments, variables } = self.recipes.remove(name).unwrap();
        self.spawn(name, Command::new(program).args(arguments).envs(variables).current_dir(self.path("")));
    }

    /// The same, from another binary.
    pub fn start_again_as(&mut self, name: &str, program: OsString) {
        self.recipes.get_mut(name).unwrap().program = program;
        self.start_again(name);
    }

    /// Gives its URL, without waiting for it.
    pub fn etcd(&mut self) -> String {
        let [client, peer] = ["etcd", "etcd-peer"].map(|name| format!("http://{}", self.address(name)));
        let mut etcd = Command::new("etcd");
        etcd.args(["--data-dir", &self.path("etcd"), "--initial-cluster", &format!("default={peer}")]);
        etcd.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
        self.spawn("etcd", etcd.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]));
        client
    }

    pub fn spawn_controller(&mut self, name: &str, flags: &[&str]) {
        let address = self.address(name);
        let folder = self.path(name);
        self.spawn(name, self.command(&["controller", "--listen", &address, "--data-dir", &folder]).args(flags));
        if self.kubeconfig.as_os_str().is_empty() {
            self.kubeconfig = Path::new(&folder).join("kubeconfig");
        }
    }

    /// Returns once it answers.
    pub fn controller(&mut self, name: &str, flags: &[&str]) {
        self.spawn_controller(name, flags);
        self.await_port(name);
    }

    pub fn await_port(&mut self, name: &str) {
        let address = self.address(name);
        until(&format!("{name} listens"), || {
            assert_eq!(self.daemons.get_mut(name).unwrap().try_wait().unwrap(), None, "{name} exited");
            std::net::TcpStream::connect(&address).is_ok()
        });
    }

    /// Its Node gets the label `name`, for selectors.
    pub fn spawn_agent(&mut self, name: &str, controller: &str, token_file: &str) {
        self.spawn_agent_with(name, controller, token_file, &[]);
    }

    /// Its address is 127.0.0.1 and it serves no names, unless `flags` say otherwise.
    pub fn spawn_agent_with(&mut self, name: &str, controller: &str, token_file: &str, flags: &[&str]) {
        let server = format!("https://{}", self.address(controller));
        let mut agent = self.command(&["agent", "--name", name, "--server", &server, "--token-file", token_file]);
        agent.args(["--data-dir", &self.path(name), "--label", &format!("name={name}")]);
        let defaults = [["--address", "127.0.0.1"], ["--dns", "off"]];
        agent.args(defaults.iter().filter(|[flag, _]| !flags.contains(flag)).flatten());
        self.spawn(name, agent.args(flags));
    }

    /// Returns once its Node is ready.
    pub fn agent(&mut self, name: &str, controller: &str) {
        self.agent_with(name, controller, &[]);
    }

    pub fn agent_with(&mut self, name: &str, controller: &str, flags: &[&str]) {
        self.spawn_agent_with(name, controller, &self.path(&format!("{controller}/join-token")), flags);
        self.ready(&format!("node/{name}"));
    }

    pub fn pid(&self, name: &str) -> Pid {
        Pid::from_child(&self.daemons[name])
    }

    pub fn signal(&self, name: &str, signal: Signal) {
        kill_process(self.pid(name), signal).unwrap();
    }

    /// Sends the signal, and waits for the daemon to exit.
    pub fn end(&mut self, name: &str, signal: Signal) -> ExitStatus {
        self.signal(name, signal);
        self.exit(name)
    }

    pub fn exit(&mut self, name: &str) -> ExitStatus {
        let status = found(&format!("{name} exits"), || self.daemons.get_mut(name).unwrap().try_wait().unwrap());
        self.daemons.remove(name);
        status
    }

    pub fn is_running(&mut self, name: &str) -> bool {
        self.daemons.get_mut(name).is_some_and(|daemon| daemon.try_wait().unwrap().is_none())
    }

    pub fn log(&self, name: &str) -> String {
        fs::read_to_string(self.path(&format!("{name}.log"))).unwrap_or_default()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(arguments).env("BERTH_CONFIG", &self.kubeconfig).current_dir(self.folder.path());
        command.envs(self.variables.clone());
        command
    }

    /// Standard output if the command succeeds, and standard error if not.
    pub fn attempt(&self, arguments: &[&str]) -> Result<String, String> {
        let output = output_in_time(&mut self.command(arguments));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    #[track_caller]
    pub fn berth(&self, arguments: &[&str]) -> String {
        match self.attempt(arguments) {
            Ok(output) => output,
            Err(error) => panic!("berth {arguments:?}: {error}"),
        }
    }

    /// The command must fail, and say `why`.
    #[track_caller]
    pub fn refuses(&self, arguments: &[&str], why: &str) -> String {
        let error = self.attempt(arguments).expect_err("the command succeeded");
        assert!(error.contains(why), "berth {arguments:?}: {error}");
        error
    }

    #[track_caller]
    pub fn apply(&self, kind: &str, name: &str, spec: Value) {
        let record = json!({"apiVersion": "berth.dev/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        fs::write(self.path("manifest.json"), record.to_string()).unwrap();
        self.berth(&["apply", "-f", "manifest.json"]);
    }

    /// `job/db` or `jobs`, as JSON. It is null if the command fails.
    pub fn get(&self, what: &str) -> Value {
        self.attempt(&["get", what, "-o", "json"]).map_or(Value::Null, |json| serde_json::from_str(&json).unwrap())
    }

    #[track_caller]
    pub fn ready(&self, record: &str) {
        self.wait(record, "condition=Ready");
    }

    #[track_caller]
    pub fn wait(&self, record: &str, state: &str) {
        self.berth(&["wait", &format!("--for={state}"), record, &format!("--timeout={}s", DEADLINE.as_secs())]);
    }

    /// Runs the test plugin on every node, as the Plugin `disks`.
    pub fn run_plugin(&self, flags: &[&str]) {
        let plugin = json!({"name": "disks", "type": "Monolith"});
        let task = json!({"name": "plugin", "command": self.cloud.plugin_command(flags), "csiPlugin": plugin});
        self.apply("Job", "disks", json!({"type": "System", "tasks": [task]}));
        self.ready("job/disks");
    }

    /// What a person needs to see of a test that has failed.
    fn dump(&self) {
        for arguments in [&["get", "all", "-A", "-o", "wide"][..], &["get", "attachments", "-A"], &["events", "-A"]] {
            match self.attempt(arguments) {
                Ok(output) => eprintln!("--- berth {}\n{}", arguments.join(" "), last_lines(&output, 60)),
                Err(error) => eprintln!("--- berth {}\n{error}", arguments.join(" ")),
            }
        }
        for name in self.recipes.keys() {
            eprintln!("--- {name}\n{}", last_lines(&self.log(name), 30));
        }
        eprintln!("--- the test plugin's last calls on volumes");
        let calls: Vec<_> = self.cloud.calls().into_iter().filter(|call| !call.volume.is_empty()).collect();
        for call in &calls[calls.len().saturating_sub(20)..] {
            eprintln!("{:?} {} {} {:?}", call.rpc, call.volume, call.node, call.code());
        }
        eprintln!("--- violations: {:?}", self.cloud.violations());
    }
}

/// Some commands wait without a limit, so one that overruns is killed, and so fails.
pub fn output_in_time(command: &mut Command) -> Output {
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (pid, (running, ended)) = (Pid::from_child(&child), mpsc::channel::<()>());
    std::thread::spawn(move || {
        if ended.recv_timeout(DEADLINE * 3 / 2) == Err(mpsc::RecvTimeoutError::Timeout) {
            let _ = kill_process(pid, Signal::KILL);
        }
    });
    let output = child.wait_with_output().unwrap();
    drop(running);
    output
}

fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.dump();
        }
        let violations = self.cloud.violations();
        for mut daemon in std::mem::take(&mut self.daemons).into_values() {
            let _ = daemon.kill();
            let _ = daemon.wait();
        }
        remains::end_all(self.folder.path());
        if !std::thread::panicking() {
            assert_eq!(violations, Vec::<String>::new(), "the test plugin saw CSI's rules broken");
        }
    }
}
