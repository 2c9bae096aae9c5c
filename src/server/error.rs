//! Refusals, as Kubernetes' `Status` objects.

use std::fmt::Display;

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::{HeaderValue, StatusCode, header};
use serde_json::{Value, json};

use crate::api::{FieldError, GROUP, Ref};
use crate::store::StoreError;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: StatusCode,
    reason: &'static str,
    message: String,
    details: Option<Box<Value>>,
    /// For the audit trail, where the request's path does not name the record.
    record: Option<Box<Ref>>,
}

macro_rules! refusals {
    ($($name:ident: $code:ident $reason:literal,)+) => {
        impl ApiError {$(
            pub fn $name(message: impl Display) -> Self {
                Self { code: StatusCode::$code, reason: $reason, message: message.to_string(), details: None, record: None }
            }
        )+}
    };
}

refusals! {
    bad_request: BAD_REQUEST "BadRequest",
    unauthorized: UNAUTHORIZED "Unauthorized",
    forbidden: FORBIDDEN "Forbidden",
    missing: NOT_FOUND "NotFound",
    not_allowed: METHOD_NOT_ALLOWED "MethodNotAllowed",
    too_slow: REQUEST_TIMEOUT "Timeout",
    conflict: CONFLICT "Conflict",
    expired: GONE "Expired",
    too_large: PAYLOAD_TOO_LARGE "RequestEntityTooLarge",
    unsupported: UNSUPPORTED_MEDIA_TYPE "UnsupportedMediaType",
    unprocessable: UNPROCESSABLE_ENTITY "Invalid",
    too_many: TOO_MANY_REQUESTS "TooManyRequests",
    headers_too_large: REQUEST_HEADER_FIELDS_TOO_LARGE "BadRequest",
    internal: INTERNAL_SERVER_ERROR "InternalError",
    unavailable: SERVICE_UNAVAILABLE "ServiceUnavailable",
    unconfirmed: GATEWAY_TIMEOUT "Timeout",
    full: INSUFFICIENT_STORAGE "InsufficientStorage",
}

impl ApiError {
    pub fn not_found(target: &Ref) -> Self {
        Self::missing(format_args!("{} {:?} not found", target.kind.singular(), target.name)).about(target)
    }

    pub fn already_exists(target: &Ref, is_deleting: bool) -> Self {
        let note = if is_deleting { ", and is being deleted" } else { "" };
        let error = Self::conflict(format_args!("{} {:?} already exists{note}", target.kind.singular(), target.name));
        Self { reason: "AlreadyExists", ..error }.about(target)
    }

    /// kubectl prints only the causes, and other clients only the message, so both say everything.
    pub fn invalid(target: &Ref, faults: Vec<FieldError>) -> Self {
        let listed = faults.iter().map(FieldError::to_string).collect::<Vec<_>>().join("; ");
        let cause =
            |fault: &FieldError| json!({"reason": "FieldValueInvalid", "field": fault.path, "message": fault.message});
        let causes: Vec<_> = faults.iter().map(cause).collect();
        let details = json!({"group": GROUP, "kind": target.kind, "name": target.name, "causes": causes});
        Self { details: Some(Box::new(details)), ..Self::unprocessable(format_args!("{target} is invalid: {listed}")) }
    }

    pub fn invalid_field(target: &Ref, path: &str, message: impl Display) -> Self {
        Self::invalid(target, vec![FieldError::new(path, message)])
    }

    pub fn forbidden_on(record: Ref, message: impl Display) -> Self {
        let error = Self::forbidden(format_args!("{record}: {message}"));
        Self { record: Some(record.into()), ..error }
    }

    fn about(self, target: &Ref) -> Self {
        let details = json!({"group": GROUP, "kind": target.kind.plural(), "name": target.name});
        Self { details: Some(Box::new(details)), ..self }
    }

    pub fn status(&self) -> Value {
        let mut status = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "code": self.code.as_u16(), "reason": self.reason, "message": self.message,
        });
        if let Some(details) = &self.details {
            status["details"] = Value::clone(details);
        }
        status
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Unknown(_) => Self::unconfirmed(format_args!("{error}; read the record to find out")),
            StoreError::Unavailable(_) | StoreError::Compacted => Self::unavailable(error),
            StoreError::Full(_) => Self::full(error),
            StoreError::TooLarge(_) => Self::too_large(error),
            _ => Self::internal(error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.code, Json(self.status())).into_response();
        if let Some(record) = self.record {
            response.extensions_mut().insert(*record);
        }
        if self.code == StatusCode::TOO_MANY_REQUESTS {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
