//! Asks a running controller to add this one's member, and stores what it answers.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::folder::{Folder, Note};
use crate::credentials::{Connector, DialError, JoinToken, SERVER_NAME};
use crate::link::address_of;
use crate::roles::data_folder;
use crate::server::access::{Acceptance, Application, CONTROLLERS_PATH};
use crate::store::Key;

const ASK_TIMEOUT: Duration = Duration::from_secs(30);
const ASK_AGAIN: Duration = Duration::from_millis(500);
const ANSWER_BYTES: usize = 1 << 20;
const HOW_TO_GET_A_TOKEN: &str = "make one with `berth token create NAME --role controller`";

/// Returns the cluster's members. It waits for a cluster that cannot take a member yet, but not for one that refuses.
pub async fn join(
    server: &str,
    token_file: &Path,
    data_dir: &Path,
    note: &Note,
    key: Option<&Key>,
) -> anyhow::Result<String> {
    ensure!(
        !data_folder::store_file(data_dir).exists(),
        "{} holds a cluster of its own; join with an empty --data-dir, or use --cluster-init",
        data_dir.display()
    );
    let address = address_of(server)?;
    let text = std::fs::read_to_string(token_file).with_context(|| format!("cannot read {}", token_file.display()))?;
    let token: JoinToken = text
        .parse()
        .map_err(|_| anyhow!("{} holds no token for controllers; {HOW_TO_GET_A_TOKEN}", token_file.display()))?;
    let application = Application { peer: note.peer.clone(), secrets_key: key.map(Key::fingerprint) };
    let mut last_wait = String::new();
    let acceptance = loop {
        let asked = timeout(ASK_TIMEOUT, ask(&address, &token, &application)).await;
        match asked.unwrap_or_else(|_| Ok(Err(format!("{address} does not answer")))).context("cannot join")? {
            Ok(acceptance) => break acceptance,
            Err(wait) if wait == last_wait => {}
            Err(wait) => {
                tracing::warn!("cannot join yet: {wait}; trying again");
                last_wait = wait;
            }
        }
        sleep(ASK_AGAIN).await;
    };
    let is_new = !Folder::of(data_dir).exists();
    let folder = if is_new { Folder::draft(data_dir)? } else { Folder::of(data_dir) };
    folder.write_credentials(&acceptance.credentials).await?;
    folder.write_note(note).await?;
    if is_new {
        folder.commit(data_dir)?;
    }
    tracing::info!("joining as controller/{}; it serves once its member has caught up", note.peer.name);
    Ok(acceptance.members)
}

/// The inner error is one that may pass.
async fn ask(
    address: &str,
    token: &JoinToken,
    application: &Application,
) -> anyhow::Result<Result<Acceptance, String>> {
    let request = Request::post(format!("https://{SERVER_NAME}{CONTROLLERS_PATH}"))
        .header(AUTHORIZATION, format!("Bearer {}", token.bearer.expose()))
        .header(CONTENT_TYPE, "application/json")
        .body(Full::new(Bytes::from(serde_json::to_vec(application)?)))?;
    let mut connection = match Connector::new(token.pin)?.connect(address).await {
        Ok(connection) => connection,
        Err(DialError::Unreachable(why)) => return Ok(Err(why)),
        Err(DialError::Misconfigured(why)) => bail!("{why}; check --join and --token-file"),
    };
    let exchange = async {
        let (head, body) = connection.send_request(request).await?.into_parts();
        Ok::<_, tower::BoxError>((head.status, Limited::new(body, ANSWER_BYTES).collect().await?.to_bytes()))
    };
    let (status, body) = match exchange.await {
        Ok(answer) => answer,
        Err(error) => return Ok(Err(format!("{address}: {error}"))),
    };
    let refusal: Value = serde_json::from_slice(&body).unwrap_or_default();
    let why = refusal["message"].as_str().unwrap_or(status.as_str()).to_owned();
    match status {
        StatusCode::OK => {
            Ok(Ok(serde_json::from_slice(&body).map_err(|_| anyhow!("the answer of {address} cannot be read"))?))
        }
        StatusCode::UNAUTHORIZED => bail!("the token is unknown or was revoked; {HOW_TO_GET_A_TOKEN}"),
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE | StatusCode::GATEWAY_TIMEOUT => {
            Ok(Err(format!("{why} (see `berth get controllers`)")))
        }
        _ => bail!("{why}"),
    }
}
