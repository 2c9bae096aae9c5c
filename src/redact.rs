//! Takes secrets out of text that an engine, a supervisor, a plugin or restic has written. Pure.
//!
//! Such text quotes what it was given in its own way: escaped, encoded, in part, or cut short. So each secret is looked
//! for in several spellings, and any long enough stretch of one counts.

use std::collections::{HashMap, VecDeque};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

use crate::api::{MountFlags, REDACTED, Sensitive};

/// Hiding anything shorter, such as the flag `ro`, would garble the text, and the gaps would reveal what was hidden.
const MIN_SECRET_BYTES: usize = 3;
/// A text that shares this many consecutive bytes with a secret is taken to quote it.
const STRETCH_BYTES: usize = 12;
/// Beyond this many secrets, the oldest are forgotten.
const MAX_SECRETS: usize = 1024;

#[derive(Default)]
pub struct Redactor {
    secrets: VecDeque<Sensitive>,
}

impl Redactor {
    pub fn add(&mut self, secret: &str) {
        let secret = secret.trim();
        if secret.len() < MIN_SECRET_BYTES {
            return;
        }
        self.secrets.retain(|known| known.expose() != secret);
        if self.secrets.len() == MAX_SECRETS {
            self.secrets.pop_front();
        }
        self.secrets.push_back(Sensitive::new(secret));
    }

    pub fn add_mount_flags(&mut self, flags: &MountFlags) {
        for flag in flags.iter().flat_map(|flags| flags.expose().split(',')) {
            self.add(flag);
            if let Some((_, value)) = flag.split_once('=') {
                self.add(value);
            }
        }
    }

    pub fn redact(&self, text: &str) -> String {
        let mut stretches: HashMap<&[u8], Vec<usize>> = HashMap::new();
        for (start, stretch) in text.as_bytes().windows(STRETCH_BYTES).enumerate() {
            stretches.entry(stretch).or_default().push(start);
        }
        let mut is_hidden = vec![false; text.len()];
        for spelling in self.secrets.iter().flat_map(|secret| spellings(secret.expose())) {
            for (start, _) in text.match_indices(&spelling) {
                is_hidden[start..start + spelling.len()].fill(true);
            }
            for stretch in spelling.as_bytes().windows(STRETCH_BYTES) {
                for start in stretches.remove(stretch).unwrap_or_default() {
                    is_hidden[start..start + STRETCH_BYTES].fill(true);
                }
            }
        }

        let mut redacted = String::new();
        let mut was_hiding = false;
        for (start, character) in text.char_indices() {
            let is_hiding = is_hidden[start..start + character.len_utf8()].contains(&true);
            if !is_hiding {
                redacted.push(character);
            } else if !was_hiding {
                redacted.push_str(REDACTED);
            }
            was_hiding = is_hiding;
        }
        redacted
    }
}

fn spellings(secret: &str) -> Vec<String> {
    let json = as_json(secret);
    let go = as_go_string(secret);
    let mut all = vec![
        secret.to_owned(),
        secret.replace(char::is_control, " "),
        without_quotes(&format!("{secret:?}")),
        // These are escaped twice, because an engine quotes its runtime's message, which has quoted the command.
        as_json(&json),
        as_json(&go),
        go,
        // Go's encoder escapes these too.
        json.replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026"),
        json,
        percent_encoded(secret),
        STANDARD_NO_PAD.encode(secret),
    ];
    // Podman keeps one line of its runtime's message.
    all.extend(secret.lines().map(Into::into));
    all.sort_unstable();
    all.dedup();
    all.retain(|spelling| spelling.len() >= MIN_SECRET_BYTES);
    all
}

fn as_json(text: &str) -> String {
    without_quotes(&serde_json::Value::from(text).to_string())
}

/// As Go's `%q` writes it, which Docker, runc and most plugins use.
fn as_go_string(text: &str) -> String {
    let escape = |character: char| match character {
        '"' | '\\' => format!("\\{character}"),
        '\x07' => r"\a".into(),
        '\x08' => r"\b".into(),
        '\t' => r"\t".into(),
        '\n' => r"\n".into(),
        '\x0b' => r"\v".into(),
        '\x0c' => r"\f".into(),
        '\r' => r"\r".into(),
        ' ' => " ".into(),
        _ if character.is_ascii_control() => format!("\\x{:02x}", u32::from(character)),
        _ if character.is_control() || character.is_whitespace() => format!("\\u{:04x}", u32::from(character)),
        _ => character.to_string(),
    };
    text.chars().map(escape).collect()
}

fn without_quotes(quoted: &str) -> String {
    quoted.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(quoted).to_owned()
}

fn percent_encoded(text: &str) -> String {
    let encode = |byte: u8| {
        let is_plain = byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
        if is_plain { char::from(byte).to_string() } else { format!("%{byte:02X}") }
    };
    text.bytes().map(encode).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::any;
    use proptest::test_runner::TestRunner;

    use super::*;

    fn redact(secret: &str, text: &str) -> String {
        let mut redactor = Redactor::default();
        redactor.add(secret);
        redactor.redact(text)
    }

    #[test]
    fn a_secret_is_hidden_however_it_is_quoted() {
        for (secret, quoted) in [
            ("hunter2\n", "hunter2"),
            ("a\"b\\c", r#"a\"b\\c"#),
            ("a\"b\\c", r#"a\\\"b\\\\c"#),
            ("one\ntwo", r"one\ntwo"),
            ("one\ntwo", "one two"),
            ("one\ntwo", "two"),
            ("one\0two\x07", r"one\x00two\a"),
            ("p@ss/w&rd", "p%40ss%2Fw%26rd"),
            ("p@ss/w&rd", r"p@ss/w\u0026rd"),
            ("hunter2", "aHVudGVyMg"),
            ("postgres://app:correct-horse@db/app", "app:correct-horse"),
            ("пароль-от-базы", "пароль-от"),
        ] {
            assert_eq!(redact(secret, &format!("cannot use [{quoted}] here")), "cannot use [<redacted>] here");
        }
    }

    #[test]
    fn other_text_is_left_alone() {
        let text = "cannot run \"postgres\": permission denied";
        assert_eq!(redact("postgres://app:correct-horse@db/app", text), text);
        assert_eq!(redact("n", text), text);
    }

    #[test]
    fn no_secret_survives_being_quoted() {
        let secrets_in_texts = (any::<String>(), any::<String>());
        let outcome = TestRunner::deterministic().run(&secrets_in_texts, |(middle, around)| {
            let secret = format!("Zq{middle}Qz");
            let redacted = redact(&secret, &format!("{around}{secret:?}{around}{secret}"));
            assert!(!redacted.contains(&secret), "{redacted}");
            assert_eq!(redacted.matches("Zq").count(), 2 * around.matches("Zq").count(), "{redacted}");
            Ok(())
        });
        outcome.unwrap();
    }
}
