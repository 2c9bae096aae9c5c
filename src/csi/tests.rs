//! The gRPC adapter against a server that answers as each test scripts it.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixListener;
use tokio::task::JoinSet;

use super::*;
use crate::api::{AllocationId, Capability, Code, Request, Sensitive};

const PATIENT: Span = Span::seconds(60);

enum Answer {
    Message(Vec<u8>),
    Status(tonic::Status),
    Never,
}

struct Scripted {
    plugin: Arc<dyn Plugin>,
    server: tokio::task::AbortHandle,
    client: JoinSet<()>,
    _folder: tempfile::TempDir,
}

/// The socket appears only once the connector is waiting for it.
async fn scripted(script: fn(&http::request::Parts) -> Answer) -> Scripted {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("csi.sock");
    let mut connecting = UnixConnector.connect(&socket);
    assert!(futures::poll!(&mut connecting).is_pending());
    let listener = UnixListener::bind(&socket).unwrap();
    let service = hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| async move {
        let (status, body) = match script(&request.into_parts().0) {
            Answer::Message(bytes) => {
                (tonic::Status::ok(""), [&[0][..], &u32::try_from(bytes.len()).unwrap().to_be_bytes(), &bytes].concat())
            }
            Answer::Status(status) => (status, Vec::new()),
            Answer::Never => std::future::pending().await,
        };
        let mut trailers = http::HeaderMap::new();
        status.add_header(&mut trailers).unwrap();
        let body = Full::new(Bytes::from(body)).with_trailers(std::future::ready(Some(Ok(trailers))));
        Ok::<_, Infallible>(http::Response::new(body))
    });
    let server = tokio::spawn(async move {
        let stream = TokioIo::new(listener.accept().await.unwrap().0);
        hyper::server::conn::http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await
    });
    let Connection { plugin, closed } = tokio::time::timeout(PATIENT.0, connecting).await.unwrap();
    Scripted { plugin, server: server.abort_handle(), client: JoinSet::from_iter([closed]), _folder: folder }
}

fn delete() -> ControllerCall {
    ControllerCall {
        instance: AllocationId::default(),
        request: Request::DeleteVolume { disk: DiskId::new("a") },
        secret: [("key".into(), Sensitive::new("hunter2"))].into(),
        mount_flags: vec![Sensitive::new("ro,password=sesame")],
        timeout: PATIENT,
    }
}

#[tokio::test]
async fn a_call_carries_its_deadline_and_an_unset_ready_means_ready() {
    let scripted = scripted(|request| match (request.uri.host(), request.headers["grpc-timeout"].as_bytes()) {
        (Some("localhost"), b"60000m") => Answer::Message(Vec::new()),
        other => Answer::Status(tonic::Status::internal(format!("{other:?}"))),
    })
    .await;
    assert_eq!(scripted.plugin.probe(PATIENT).await, Ok(true));
}

#[tokio::test]
async fn a_plugins_error_is_quoted_short_and_without_secrets() {
    let scripted = scripted(|_| {
        Answer::Status(tonic::Status::unavailable(format!("hunter2\n-o ro,password=sesame {}", "é".repeat(2000))))
    })
    .await;
    let Err(CallError::Answered(Code::Unavailable, text)) = scripted.plugin.controller(&delete()).await else {
        panic!("the plugin's own code is kept");
    };
    assert!(text.starts_with("<redacted> -o ro,<redacted> é") && text.len() < grpc::MAX_ERROR_BYTES + 32, "{text}");
}

#[tokio::test]
async fn only_a_call_that_may_still_be_running_counts_as_unanswered() {
    let gave_up = scripted(|_| Answer::Status(tonic::Status::deadline_exceeded("slow"))).await;
    assert!(matches!(gave_up.plugin.probe(PATIENT).await, Err(CallError::NoAnswer(_))));

    let wordy = scripted(|_| Answer::Message(vec![0; 1 << 20])).await;
    assert!(matches!(wordy.plugin.probe(PATIENT).await, Err(CallError::Answered(Code::Internal, _))));

    let mut hung = scripted(|_| Answer::Never).await;
    let mut cut_off = hung.plugin.probe(PATIENT);
    assert!(futures::poll!(&mut cut_off).is_pending());
    assert!(matches!(hung.plugin.probe(Span(Duration::from_millis(50))).await, Err(CallError::NoAnswer(_))));
    hung.server.abort();
    assert!(matches!(cut_off.await, Err(CallError::NoAnswer(_))));
    tokio::time::timeout(PATIENT.0, hung.client.join_next()).await.expect("the drop is noticed");
    assert!(matches!(hung.plugin.probe(PATIENT).await, Err(CallError::NotSent(_))));
}

#[tokio::test]
async fn a_node_instance_is_not_asked_for_the_controller_service_that_it_advertises() {
    let scripted = scripted(|request| match request.uri.path() {
        "/csi.v1.Identity/GetPluginCapabilities" => {
            let service = |r#type| wire::PluginCapability {
                r#type: Some(wire::plugin_capability::Type::Service(wire::plugin_capability::Service { r#type })),
            };
            let capabilities = vec![service(0), service(1), service(99)];
            Answer::Message(wire::GetPluginCapabilitiesResponse { capabilities }.encode_to_vec())
        }
        "/csi.v1.Identity/GetPluginInfo" | "/csi.v1.Node/NodeGetCapabilities" => Answer::Message(Vec::new()),
        _ => Answer::Status(tonic::Status::unimplemented("no such service")),
    })
    .await;
    let fingerprint = scripted.plugin.fingerprint(PluginType::Node, PATIENT).await.unwrap();
    assert_eq!((fingerprint.capabilities, fingerprint.node.is_some()), ([Capability::ControllerService].into(), true));
    assert!(scripted.plugin.fingerprint(PluginType::Monolith, PATIENT).await.is_err());
}
