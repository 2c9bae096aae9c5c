//! `berth token`: who may call the cluster, and which agents may join it.

use crate::api::Span;
use std::path::PathBuf;

use anyhow::Context;

use crate::api::{Key, Kind, Name, Ref, Role, TokenSpec};
use crate::cli::connect::Cluster;
use crate::cli::terminal::exit::bad_input;
use crate::cli::terminal::out::{Table, note, say};
use crate::client::{Call, Client, Query};
use crate::credentials::PrivateFile;
use crate::server::access::{Issued, JOIN_TOKEN_PATH, NewToken, TOKENS_PATH};

/// Create, list and revoke tokens
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  berth token create dashboard
  berth token create ci --role admin --write-kubeconfig ci.kubeconfig
  berth token create ann --role editor -n staging --expires 30d --write-kubeconfig ann.kubeconfig
  berth token revoke ci")]
pub struct Options {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Make a token and print it; it cannot be shown again
    ///
    /// With -n, an editor's or a read-only token is for that namespace alone.
    Create {
        name: Name,
        /// What the token may do
        #[arg(long, value_enum, default_value = "read-only")]
        role: Grant,
        /// How long the token works, such as 30d [default: until it is revoked]
        #[arg(long, value_name = "DURATION")]
        expires: Option<Span>,
        /// Write a kubeconfig with the token to this file, instead of printing it
        #[arg(long, value_name = "FILE")]
        write_kubeconfig: Option<PathBuf>,
    },
    /// List the tokens, without their secrets
    List,
    /// End a token at once. For `admin` and `join`, each controller writes a new one to its data folder
    Revoke { name: Name },
    /// Replace the join token and print the new one. Nodes that have joined are not affected
    RotateJoin,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Grant {
    /// Everything
    Admin,
    /// Run containers with volumes in one namespace
    Editor,
    /// Read records and logs
    ReadOnly,
    /// Join agents
    Join,
    /// Join controllers, which can then read and change everything
    Controller,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = options.cluster.client()?;
    match options.command {
        Command::Create { name, role, expires, write_kubeconfig } => {
            let asked = NewToken { name, role: role.into(), namespace: options.cluster.namespace.clone(), expires };
            create(&client, asked, write_kubeconfig).await?;
        }
        Command::List => {
            let mut table = Table::new(["NAME", "ROLE", "CREATED", "NAMESPACE", "EXPIRES"]);
            for token in client.list::<TokenSpec>(&Query::all(Kind::Token)).await? {
                let created = token.metadata.creation_timestamp.unwrap_or_default();
                let namespace = token.spec.namespace.as_deref().unwrap_or("<all>").into();
                let expires = token.spec.expires.map_or("<never>".into(), |time| time.to_string());
                table.row([
                    token.name().to_string(),
                    token.spec.role.to_string(),
                    created.to_string(),
                    namespace,
                    expires,
                ]);
            }
            table.print();
        }
        Command::Revoke { name } => {
            let token = Ref::new(Kind::Token, &Key::global(name));
            client.delete(&token).await?;
            say!("{token} revoked");
        }
        Command::RotateJoin => {
            say!("{}", client.json::<Issued>(Call::post(JOIN_TOKEN_PATH)).await?.token.expose());
            note!("The old join token is revoked. Each controller writes this one to join-token in its data folder.");
        }
    }
    Ok(())
}

impl From<Grant> for Role {
    fn from(grant: Grant) -> Self {
        match grant {
            Grant::Admin => Self::Admin,
            Grant::Editor => Self::Editor,
            Grant::ReadOnly => Self::ReadOnly,
            Grant::Join => Self::Join,
            Grant::Controller => Self::Controller,
        }
    }
}

async fn create(client: &Client, asked: NewToken, kubeconfig: Option<PathBuf>) -> anyhow::Result<()> {
    asked.check().map_err(bad_input)?;
    if matches!(asked.role, Role::Join | Role::Controller) && kubeconfig.is_some() {
        return Err(bad_input("a join token has no use in a kubeconfig"));
    }
    let name = &asked.name;
    let issue = client.json::<Issued>(Call::post(TOKENS_PATH).body(&asked));
    let Some(path) = kubeconfig else {
        say!("{}", issue.await?.token.expose());
        return Ok(());
    };
    // The file is created before the request is sent, so that a bad path does not leave a token whose secret is lost.
    let mut file = PrivateFile::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
    let written =
        file.append(issue.await?.kubeconfig.unwrap_or_default().expose().as_bytes()).and_then(|()| file.commit());
    written.with_context(|| format!("cannot write {}; revoke token/{name} and create it again", path.display()))?;
    say!("token/{name} created, and written to {}", path.display());
    Ok(())
}
