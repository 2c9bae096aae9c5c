//! `berth ui`.

use std::io::IsTerminal;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::api::{DEFAULT_NAMESPACE, Name};
use crate::cli::connect::Cluster;
use crate::cli::terminal::out::{self, Line, Tone, note};
use crate::credentials::{Digest, random, write_private};
use crate::web::{BrowserAccess, Feed, Site, serve};

/// Open a live, read-only page about the cluster
///
/// The page is served on 127.0.0.1 until this command ends. The link that it prints admits one browser, once.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth ui
  ssh -L 7480:127.0.0.1:7480 HOST berth ui --port 7480    # from another machine")]
pub struct Options {
    /// [default: a free one]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// Only print the link
    #[arg(long)]
    no_open: bool,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = options.cluster.client()?;
    let home = options.cluster.config()?.namespace.clone().unwrap_or(Name::new_static(DEFAULT_NAMESPACE));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port))
        .await
        .with_context(|| format!("cannot listen on 127.0.0.1:{}; give another --port", options.port))?;
    let address = listener.local_addr()?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let (feed, following) = Feed::open(&client).await?;
    let site = Arc::new(Site { access: BrowserAccess::new()?, feed, client, home });
    tokio::select! {
        error = following => Err(error.into()),
        never = serve(listener, site.clone()) => match never {},
        () = invite(&site.access, address, !options.no_open) => Ok(()),
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}

/// Prints a link, and another each time that one has been used.
async fn invite(access: &BrowserAccess, address: SocketAddr, may_open: bool) {
    let link_to = |ticket: Digest| format!("http://{address}/#ticket={ticket}");
    let mut tickets = access.tickets();
    let link = link_to(*tickets.borrow_and_update());
    out::print(&Line::new(Tone::Accent, &link));
    note!("The link admits one browser. Ctrl-C ends the page.");
    let mut launcher = if may_open { Launcher::open(&link).await } else { None };
    while tickets.changed().await.is_ok() {
        launcher.take();
        note!("A browser has come in. For another:");
        out::print(&Line::new(Tone::Accent, link_to(*tickets.borrow_and_update())));
    }
}

/// A private file that redirects the browser to the link. The link is not passed as an argument, because every user of
/// the machine can read a command's arguments.
struct Launcher(PathBuf);

impl Launcher {
    async fn open(link: &str) -> Option<Self> {
        let has_desktop = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
        if !has_desktop || !std::io::stdout().is_terminal() {
            return None;
        }
        let folder = std::env::var_os("XDG_RUNTIME_DIR").map_or_else(std::env::temp_dir, PathBuf::from);
        let launcher = Self(folder.join(format!("berth-ui-{}.html", Digest(random().ok()?))));
        let page = format!("<!doctype html><title>Berth</title><meta http-equiv=refresh content=\"0;url={link}\">");
        write_private(&launcher.0, page).await.ok()?;
        let mut opener = tokio::process::Command::new("xdg-open");
        // The opener gets its own process group, so that Ctrl-C here does not end the browser.
        opener.arg(&launcher.0).process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        opener.spawn().ok().map(|_| launcher)
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}
