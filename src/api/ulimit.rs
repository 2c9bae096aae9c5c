//! A task's limit on one resource, as `ulimit` sets it.

use std::fmt;
use std::str::FromStr;

/// An absent bound means no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ulimit {
    pub soft: Option<u64>,
    pub hard: Option<u64>,
}

impl Ulimit {
    /// The names that Docker and `prlimit` share.
    pub const NAMES: [&str; 14] = [
        "core",
        "cpu",
        "data",
        "fsize",
        "locks",
        "memlock",
        "msgqueue",
        "nice",
        "nofile",
        "nproc",
        "rss",
        "rtprio",
        "sigpending",
        "stack",
    ];
}

impl fmt::Display for Ulimit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [soft, hard] =
            [self.soft, self.hard].map(|bound| bound.map_or("unlimited".into(), |number| number.to_string()));
        if soft == hard { f.write_str(&soft) } else { write!(f, "{soft}:{hard}") }
    }
}

impl FromStr for Ulimit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bound = |word: &str| match word {
            "unlimited" | "-1" => Ok(None),
            _ => word.parse().map(Some).map_err(|_| format!("{text:?} is not a number, `unlimited` or SOFT:HARD")),
        };
        let (soft, hard) = text.split_once(':').unwrap_or((text, text));
        let (soft, hard) = (bound(soft)?, bound(hard)?);
        match soft.unwrap_or(u64::MAX) > hard.unwrap_or(u64::MAX) {
            true => Err(format!("in {text:?} the soft limit is above the hard one")),
            false => Ok(Self { soft, hard }),
        }
    }
}

super::spelled_as_text!(Ulimit, "a number, `unlimited` or SOFT:HARD");
