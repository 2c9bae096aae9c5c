//! Real etcd processes for tests, on loopback.

use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use etcd_client::Client;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tokio::net::{TcpSocket, TcpStream};

use super::RETRY;
use crate::store::EtcdOptions;
use crate::store::contract::soon;

pub struct Cluster {
    members: Vec<Member>,
    scheme: &'static str,
    flags: Vec<String>,
    folder: tempfile::TempDir,
}

struct Member {
    client: Port,
    peer: Port,
    process: Option<Child>,
}

/// A free port, bound without listening: etcd can take it, but nobody else is given it, even
/// while its member is down.
struct Port(TcpSocket);

impl Port {
    fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self(socket)
    }

    fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }
}

impl Cluster {
    pub async fn start(size: usize, flags: &[&str]) -> Self {
        Self::start_with(size, "http", flags.iter().map(|&flag| flag.to_owned()).collect()).await
    }

    pub async fn start_with_tls(ca: &Path, cert: &Path, key: &Path) -> Self {
        let files = [("trusted-ca", ca), ("cert", cert), ("key", key)];
        let files = files.map(|(name, path)| format!("--{name}-file={}", path.display()));
        Self::start_with(1, "https", [&files[..], &["--client-cert-auth".into()]].concat()).await
    }

    async fn start_with(size: usize, scheme: &'static str, flags: Vec<String>) -> Self {
        let member = |_| Member { client: Port::reserve(), peer: Port::reserve(), process: None };
        let members = (0..size).map(member).collect();
        let mut cluster = Self { members, scheme, flags, folder: tempfile::tempdir().unwrap() };
        (0..size).for_each(|index| cluster.launch(index));
        for member in &cluster.members {
            soon(async {
                while TcpStream::connect(member.client.address()).await.is_err() {
                    tokio::time::sleep(RETRY / 10).await;
                }
            })
            .await;
        }
        cluster
    }

    pub fn launch(&mut self, index: usize) {
        let peer_url = |index: usize| format!("http://{}", self.members[index].peer.address());
        let all: Vec<_> = (0..self.members.len()).map(|n| format!("m{n}={}", peer_url(n))).collect();
        let process = Command::new("etcd")
            .current_dir(self.folder.path())
            .arg(format!("--name=m{index}"))
            .arg(format!("--listen-client-urls={}", self.url(index)))
            .arg(format!("--advertise-client-urls={}", self.url(index)))
            .arg(format!("--listen-peer-urls={}", peer_url(index)))
            .arg(format!("--initial-advertise-peer-urls={}", peer_url(index)))
            .arg(format!("--initial-cluster={}", all.join(",")))
            .args(&self.flags)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        self.members[index].process = Some(process.expect("etcd must be on PATH"));
    }

    pub fn freeze(&mut self, index: usize) {
        let pid = Pid::from_child(self.members[index].process.as_ref().unwrap());
        kill_process(pid, Signal::STOP).unwrap();
        waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
    }

    pub fn kill(&mut self, index: usize) {
        if let Some(mut process) = self.members[index].process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub fn options(&self) -> EtcdOptions {
        EtcdOptions::new((0..self.members.len()).map(|index| self.url(index)).collect())
    }

    /// A plain client of one member, once that member serves.
    pub async fn client(&self, index: usize) -> Client {
        let mut client = Client::connect([self.url(index)], None).await.unwrap();
        soon(async {
            while client.get("any", None).await.is_err() {
                tokio::time::sleep(RETRY).await;
            }
        })
        .await;
        client
    }

    pub async fn index_of(&self, member_id: u64) -> usize {
        let list = self.client(0).await.member_list().await.unwrap();
        let member = list.members().iter().find(|member| member.id() == member_id).unwrap();
        member.name()[1..].parse().unwrap()
    }

    fn url(&self, index: usize) -> String {
        format!("{}://{}", self.scheme, self.members[index].client.address())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        (0..self.members.len()).for_each(|index| self.kill(index));
    }
}
