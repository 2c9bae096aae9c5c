//! What a record says while its call to a driver is under way, or has failed.

use crate::api::{Attempts, Code, LastError, Method, Reason, Request, Wait};

pub fn in_progress(attempts: &Attempts, method: Method) -> Wait {
    match &attempts.retry.last_error {
        Some(error) if attempts.last.is_of(method) => {
            let reason = if attempts.last.is_refused() { Reason::Refused } else { Reason::CallFailed };
            Wait::new(reason, format!("{method} is being tried again after {}", error.text))
        }
        _ => Wait::new(Reason::CallInProgress, format!("{method} is under way")),
    }
}

pub fn backing_off(attempts: &Attempts, request: &Request) -> Wait {
    let method = request.method();
    let wait = match &attempts.retry.last_error {
        // The only call that is repeated without an error is the one that asks whether a snapshot is ready.
        None => Wait::new(Reason::SnapshotPending, "the storage is still processing the snapshot"),
        Some(LastError { code, text }) if attempts.last.is_refused() => {
            let fields = fields_to_check(request, *code);
            Wait::new(Reason::Refused, format!("the plugin refused {method}: {text}; check {fields}"))
        }
        Some(LastError { code: Some(Code::NotFound), text }) if request.is_adoption() => {
            Wait::new(Reason::CallFailed, format!("{method} failed: {text}; check spec.externalId"))
        }
        Some(LastError { text, .. }) => Wait::new(Reason::CallFailed, format!("{method} failed: {text}")),
    };
    Wait { retry_at: attempts.retry.at.map(|retry| retry.at), ..wait }
}

/// The fields that a refused request was made from.
fn fields_to_check(request: &Request, code: Option<Code>) -> &'static str {
    match request {
        Request::Grow { .. } => "spec.capacity",
        Request::Modify { .. } => "spec.mutableParameters",
        Request::CreateVolume(_) if code == Some(Code::OutOfRange) => "spec.capacity",
        Request::CreateVolume(_) if request.modifies() => {
            "spec.mutableParameters, spec.accessMode, spec.mode, spec.fsType, spec.capacity, spec.parameters and spec.source"
        }
        Request::CreateVolume(_) => {
            "spec.accessMode, spec.mode, spec.fsType, spec.capacity, spec.parameters and spec.source"
        }
        Request::CreateSnapshot { .. } => "spec.volume and spec.parameters",
        Request::ValidateVolume { .. } | Request::Attach { .. } => {
            "spec.accessMode, spec.mode, spec.fsType and spec.externalId"
        }
        Request::DeleteVolume { .. }
        | Request::Detach { .. }
        | Request::FindSnapshot { .. }
        | Request::DeleteSnapshot { .. }
        | Request::ListPublished { .. }
        | Request::FreeSpace { .. } => "spec.externalId and spec.secret",
    }
}
