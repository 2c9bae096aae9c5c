//! The API over HTTPS: finding the cluster, bounded calls that fail over between controllers, and watches.
//!
//! It uses `api`, `yaml` and the frames of `link`, and stays away from the store and from printing.

mod call;
mod config;
mod connection;
mod error;
mod mirror;
mod records;
mod watch;

pub use call::{Call, Query, path_of};
pub use config::{Config, default_data_dir};
pub use connection::{Client, Download};
pub use error::{Cause, Error, Result, Status};
pub use mirror::{Change, Mirror};
pub use records::{decode, items};
pub use watch::{Update, Watch};
