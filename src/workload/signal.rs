//! Signals by name.

use rustix::process::Signal;

use super::{Error, Result};

const NAMES: [(&str, Signal); 13] = [
    ("ABRT", Signal::ABORT),
    ("ALRM", Signal::ALARM),
    ("CONT", Signal::CONT),
    ("HUP", Signal::HUP),
    ("INT", Signal::INT),
    ("KILL", Signal::KILL),
    ("PIPE", Signal::PIPE),
    ("PWR", Signal::POWER),
    ("QUIT", Signal::QUIT),
    ("TERM", Signal::TERM),
    ("USR1", Signal::USR1),
    ("USR2", Signal::USR2),
    ("WINCH", Signal::WINCH),
];

/// Reads `SIGINT`, `int` or `2`.
pub fn parse(text: &str) -> Result<Signal> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let named = NAMES.iter().find(|(known, _)| *known == name).map(|(_, signal)| *signal);
    named
        .or_else(|| Signal::from_named_raw(text.parse().ok()?))
        .ok_or_else(|| Error::Failed(format!("stopSignal {text:?} is not a known signal; try SIGTERM or SIGINT")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_are_read_by_name_or_number() {
        for text in ["SIGINT", "int", "2"] {
            assert_eq!(parse(text), Ok(Signal::INT));
        }
        for text in ["", "SIG", "0", "-9", "SIGNOPE"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
