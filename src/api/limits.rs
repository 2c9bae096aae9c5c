//! The limits on what users send. `docs/limits.md` lists them, and is kept by hand.

use std::time::Duration;

/// A record's metadata and spec, as JSON.
pub const RECORD_BYTES: usize = 512 << 10;
/// A Job's spec, as JSON. An update stores the Job, its version and two Allocations in one of etcd's transactions.
pub const JOB_SPEC_BYTES: usize = 256 << 10;
/// A request's body. It leaves room for a full record with its status, however it is indented.
pub const REQUEST_BYTES: usize = 2 << 20;
/// How long a client may take to send a body.
pub const REQUEST_TIME: Duration = Duration::from_secs(30);
/// How long a client may take to read a reply. A watch gets [`WATCH_TIME`] in addition.
pub const REPLY_TIME: Duration = Duration::from_secs(60);
/// A request's target, and the names and values of its headers.
pub const HEADER_BYTES: usize = 64 << 10;
/// Log and exec streams to one node.
pub const STREAMS_PER_NODE: usize = 512;
/// Requests that one controller serves at once, watches aside.
pub const CONCURRENT_REQUESTS: usize = 1024;
/// The bodies that one controller holds at once.
pub const CONCURRENT_BODY_BYTES: usize = 64 << 20;
/// Operations in one JSON Patch.
pub const PATCH_OPERATIONS: usize = 1000;
/// Faults reported for one record.
pub const FIELD_ERRORS: usize = 50;
/// Requirements in one selector.
pub const SELECTOR_TERMS: usize = 100;

/// Watches that one controller keeps open.
pub const OPEN_WATCHES: usize = 2048;
/// Changes kept for watches to resume from, and how far a watcher may fall behind.
pub const WATCH_HISTORY: usize = 16_384;
/// The most memory that the watch history may take, by an estimate of its records' sizes.
pub const WATCH_HISTORY_BYTES: usize = 32 << 20;
/// How long one watch lasts. Its client then resumes it.
pub const WATCH_TIME: Duration = Duration::from_secs(3600);

pub const COUNT: u32 = 10_000;
pub const RETRIES: u32 = 1000;
pub const TASKS: usize = 32;
pub const VOLUME_TEMPLATES: usize = 16;
/// The distinct volumes of one allocation, which are granted in one transaction.
pub const VOLUMES_PER_JOB: usize = 32;
pub const LABELS: usize = 128;
/// Finalizers, and owner references.
pub const REFERENCES: usize = 32;
pub const SNAPSHOTS_KEPT: u32 = 1000;
/// Each rule of a backup schedule's `keep`.
pub const BACKUPS_KEPT: u32 = 1000;
/// The backups that one round of a Repository's upkeep lists. More rounds follow.
pub const BACKUPS_PER_LISTING: usize = 250;
/// The Backups that a listing makes of one Repository.
pub const BACKUPS_PER_REPOSITORY: usize = 50_000;
/// The backups that one node uploads at once.
pub const UPLOADS_PER_NODE: usize = 2;
/// A worker's report, as JSON.
pub const REPORT_BYTES: usize = 384 << 10;
pub const CONCURRENT_CALLS: u32 = 1024;

/// CSI's limit on a string.
pub const CSI_STRING_BYTES: usize = 128;
/// CSI's limit on a map, and on all mount flags together.
pub const CSI_MAP_BYTES: usize = 4096;
/// The length of a disk's or snapshot's id. It is well above CSI's limit on a string, since real drivers put paths and
/// URLs in their ids.
pub const EXTERNAL_ID_BYTES: usize = 1024;
pub const PATH_BYTES: usize = 1024;

/// The options of a fence agent, in its policy and again in its Secret.
pub const FENCE_OPTIONS: usize = 64;
/// The switches that the leader has checked at once.
pub const SWITCH_CHECKS: usize = 16;

/// The entries of the audit trail that are kept. Refusals have room of their own, so that they push out no action.
pub const AUDITED_ACTIONS: usize = 100_000;
pub const AUDITED_REFUSALS: usize = 10_000;
/// For tokens and for strangers, each. Refusals cost their caller nothing, so further ones are only counted.
pub const AUDITED_REFUSALS_PER_SECOND: u32 = 100;
