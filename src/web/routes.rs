//! All that the page can ask for. Nothing here writes to the cluster.

use std::convert::Infallible;

use axum::body::Body;
use axum::extract::Query;
use axum::response::{IntoResponse, Response};
use futures::StreamExt;
use http::header::{self, HeaderValue};
use http::request::Parts;
use http::{Method, StatusCode};

use super::access::{BrowserAccess, is_own_origin};
use super::feed::Feed;
use super::rows::SHOWN;
use crate::api::{Name, Ref};
use crate::client::Client;
use crate::why;

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
    ("/columns.js", SCRIPT, include_str!("page/columns.js")),
    ("/detail.js", SCRIPT, include_str!("page/detail.js")),
    ("/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/link.js", SCRIPT, include_str!("page/link.js")),
    ("/main.js", SCRIPT, include_str!("page/main.js")),
    ("/model.js", SCRIPT, include_str!("page/model.js")),
    ("/views.js", SCRIPT, include_str!("page/views.js")),
];

/// With trusted types required and none allowed, the browser itself refuses to read any string as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

pub struct Site {
    pub access: BrowserAccess,
    pub feed: Feed,
    pub client: Client,
    /// The namespace that the commands in advice need not name.
    pub home: Name,
}

impl Site {
    pub async fn respond(&self, request: Parts) -> Response {
        let mut response = self.route(&request).await;
        for (name, value) in [
            ("content-security-policy", POLICY),
            ("cache-control", "no-store"),
            ("cross-origin-opener-policy", "same-origin"),
            ("cross-origin-resource-policy", "same-origin"),
            ("referrer-policy", "same-origin"),
            ("x-content-type-options", "nosniff"),
        ] {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }

    async fn route(&self, request: &Parts) -> Response {
        let path = request.uri.path();
        let headers = &request.headers;
        if !is_own_origin(headers) {
            return (StatusCode::FORBIDDEN, "only the page itself may ask").into_response();
        }
        let shut = || (StatusCode::UNAUTHORIZED, "open the newest link that berth ui has printed").into_response();
        match (&request.method, path) {
            (&Method::POST, "/key") => {
                self.access.redeem(headers).map_or_else(shut, |key| key.to_string().into_response())
            }
            (&Method::GET, "/feed" | "/why" | "/readings") if !self.access.admits(headers) => shut(),
            (&Method::GET, "/feed") => {
                let lines = Body::from_stream(self.feed.subscribe().map(Ok::<_, Infallible>));
                ([(header::CONTENT_TYPE, "application/x-ndjson")], lines).into_response()
            }
            (&Method::GET, "/why") => self.why(request).await,
            (&Method::GET, "/readings") => match Query::<Ref>::try_from_uri(&request.uri) {
                Ok(Query(record)) => axum::Json(super::readings::of(&self.client, &record).await).into_response(),
                Err(_) => (StatusCode::BAD_REQUEST, "name a record").into_response(),
            },
            (&Method::GET, _) => match FILES.iter().find(|(name, ..)| *name == path) {
                Some((_, media_type, text)) => ([(header::CONTENT_TYPE, *media_type)], *text).into_response(),
                None => StatusCode::NOT_FOUND.into_response(),
            },
            _ => (StatusCode::METHOD_NOT_ALLOWED, "the page is read-only").into_response(),
        }
    }

    async fn why(&self, request: &Parts) -> Response {
        let asked = Query::<Ref>::try_from_uri(&request.uri).ok();
        let Some(Query(record)) = asked.filter(|record| SHOWN.contains(&record.kind)) else {
            return (StatusCode::BAD_REQUEST, "name a record of a kind that the page shows").into_response();
        };
        match why::investigate(&self.client, &record, &self.home).await {
            Ok(answer) => axum::Json(answer).into_response(),
            Err(error) => (StatusCode::BAD_GATEWAY, error.to_string()).into_response(),
        }
    }
}
