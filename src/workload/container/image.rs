//! Pulls images.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use bollard::Docker;
use bollard::auth::DockerCredentials;
use bollard::models::{CreateImageInfo, ImageInspect};
use bollard::query_parameters::CreateImageOptions;
use futures::TryStreamExt;
use secrecy::ExposeSecret;
use tokio::time::Instant;

use super::engine::{Failure, QUICK, call, found};
use crate::workload::{Error, Image, PullPolicy, PullProgress, Result};

/// A pull may take any time, as long as the engine keeps reporting.
const STALL: Duration = Duration::from_secs(300);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub async fn prepare(docker: &Docker, image: &Image, report: &(dyn Fn(PullProgress) + Send + Sync)) -> Result<()> {
    match (image.pull, inspect(docker, image).await?) {
        (PullPolicy::Never | PullPolicy::IfAbsent, Some(_)) => Ok(()),
        (PullPolicy::Never, None) => Err(absent(image)),
        _ => pull(docker, image, report).await,
    }
}

pub fn absent(image: &Image) -> Error {
    let advice = if image.pull == PullPolicy::Never { ", and its pullPolicy is Never" } else { "" };
    Error::Image(format!("image {:?} is not on this node{advice}", image.reference))
}

pub async fn inspect(docker: &Docker, image: &Image) -> Result<Option<ImageInspect>> {
    let reference = tagged(&image.reference)?;
    found(call(QUICK, docker.inspect_image(&reference)).await).map_err(|failure| refused(failure, "use", image))
}

async fn pull(docker: &Docker, image: &Image, report: &(dyn Fn(PullProgress) + Send + Sync)) -> Result<()> {
    let credentials = image.credentials.as_ref().map(|credentials| DockerCredentials {
        username: Some(credentials.username.clone()),
        password: Some(credentials.password.expose_secret().into()),
        ..DockerCredentials::default()
    });
    let options = CreateImageOptions { from_image: Some(tagged(&image.reference)?), ..CreateImageOptions::default() };
    let mut events = pin!(docker.create_image(Some(options), None, credentials));
    let mut layers = Layers::default();
    let mut next_report = Instant::now();
    while let Some(event) = call(STALL, events.try_next()).await.map_err(|failure| refused(failure, "pull", image))? {
        if layers.note(event) && Instant::now() >= next_report {
            report(layers.progress());
            next_report = Instant::now() + REPORT_INTERVAL;
        }
    }
    // A pull that finds all its layers on the node has reported no progress so far.
    report(layers.progress());
    Ok(())
}

fn refused(failure: Failure, verb: &str, image: &Image) -> Error {
    match failure.during(&format!("{verb} image {:?}", image.reference)) {
        Error::Failed(message) => Error::Image(message),
        other => other,
    }
}

/// Checks the reference, because it becomes part of a URL's path. Adds a missing tag, because the engine would
/// otherwise pull every tag.
fn tagged(reference: &str) -> Result<String> {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-:@[]".contains(c))
    };
    if !reference.split('/').all(is_part) {
        return Err(Error::Image(format!("{reference:?} is not an image reference, such as postgres:17")));
    }
    let has_tag = reference.rsplit('/').next().is_some_and(|name| name.contains(':'));
    Ok(if has_tag { reference.into() } else { format!("{reference}:latest") })
}

#[derive(Default)]
struct Layer {
    fetched: u64,
    size: u64,
    done: bool,
}

#[derive(Default)]
struct Layers(BTreeMap<String, Layer>);

impl Layers {
    /// Returns whether the event was about a layer.
    fn note(&mut self, event: CreateImageInfo) -> bool {
        let (Some(id), Some(status)) = (event.id, event.status) else { return false };
        if status.starts_with("Pulling from") {
            return false;
        }
        let layer = self.0.entry(id).or_default();
        let detail = event.progress_detail.unwrap_or_default();
        let bytes = |count: Option<i64>| count.and_then(|count| u64::try_from(count).ok()).unwrap_or(0);
        match status.as_str() {
            "Downloading" => {
                layer.fetched = bytes(detail.current);
                layer.size = bytes(detail.total);
            }
            "Download complete" => layer.fetched = layer.size,
            "Pull complete" | "Already exists" => {
                layer.fetched = layer.size;
                layer.done = true;
            }
            _ => {}
        }
        true
    }

    fn progress(&self) -> PullProgress {
        let sum = |bytes: fn(&Layer) -> u64| self.0.values().map(bytes).fold(0, u64::saturating_add);
        PullProgress {
            bytes_done: sum(|layer| layer.fetched),
            bytes_total: sum(|layer| layer.size),
            layers_done: self.0.values().filter(|layer| layer.done).count(),
            layers_total: self.0.len(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_gets_a_tag_and_cannot_steer_the_url() {
        assert_eq!(tagged("postgres").unwrap(), "postgres:latest");
        assert_eq!(tagged("host:5000/team/db").unwrap(), "host:5000/team/db:latest");
        for complete in ["postgres:17", "db@sha256:0abc", "[::1]:5000/db:1"] {
            assert_eq!(tagged(complete).unwrap(), complete);
        }
        for bad in ["", "../containers/x", "a//b", "a?b", "a#b", "a b", "a/%2e%2e"] {
            assert!(tagged(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn progress_sums_over_layers() {
        let mut layers = Layers::default();
        for event in [
            r#"{"id":"17","status":"Pulling from library/postgres"}"#,
            r#"{"id":"a","status":"Downloading","progressDetail":{"current":10,"total":100}}"#,
            r#"{"id":"b","status":"Downloading","progressDetail":{"current":5,"total":50}}"#,
            r#"{"id":"a","status":"Extracting","progressDetail":{"current":1,"total":100}}"#,
            r#"{"id":"a","status":"Pull complete"}"#,
        ] {
            layers.note(serde_json::from_str(event).unwrap());
        }
        let expected = PullProgress { bytes_done: 105, bytes_total: 150, layers_done: 1, layers_total: 2 };
        assert_eq!(layers.progress(), expected);
    }
}
