//! YAML that readers of both 1.1 and 1.2 take the same way.

use saphyr_parser::{Event, Parser, ScalarStyle};
use serde_json::Value;

/// `serde_yaml` follows YAML 1.2 and cannot be told to quote more, so the quotes that 1.1 needs are added afterwards.
pub fn write(value: &Value) -> String {
    // This cannot fail, because JSON has only string keys and finite numbers.
    let text = serde_yaml::to_string(value).unwrap_or_default();
    let mut unread = text.chars();
    let mut characters_read = 0;
    let mut written = String::with_capacity(text.len());
    // The writer treats these two characters as line ends and the parser does not, so the parser is given `\n`.
    let to_parse = text.replace(['\u{2028}', '\u{2029}'], "\n");
    for (event, span) in Parser::new_from_str(&to_parse).map_while(Result::ok) {
        let Event::Scalar(scalar, style, ..) = event else { continue };
        if !needs_quotes(&scalar) {
            continue;
        }
        let length_as_spelled = match style {
            ScalarStyle::Plain if scalar.parse::<serde_json::Number>().is_err() => scalar.len(),
            ScalarStyle::SingleQuoted => scalar.len() + 2,
            _ => continue,
        };
        // The parser's positions count characters, not bytes.
        let start = span.start.index();
        written.extend(unread.by_ref().take(start.saturating_sub(characters_read)));
        unread.nth(length_as_spelled - 1);
        characters_read = start + length_as_spelled;
        written += &format!("\"{scalar}\"");
    }
    written.extend(unread);
    written
}

/// Whether YAML 1.1, which kubectl reads, could take this text for something else, such as a boolean, a number or a
/// time.
fn needs_quotes(text: &str) -> bool {
    let is_numeric = text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c))
        && text.contains(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_digit() || "_:.+-TZ".contains(c));
    is_numeric || ["y", "n", "yes", "no", "on", "off", "<<", "="].iter().any(|word| text.eq_ignore_ascii_case(word))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_that_looks_like_something_else_is_quoted() {
        let value = json!({"on": ["no", "999:59", "0755", "10Gi", 1, "ends in \x01", "\\x01\\x01\""]});
        let text = write(&value);
        assert!(text.starts_with("\"on\":\n- \"no\"\n- \"999:59\"\n- \"0755\"\n- 10Gi\n- 1\n"), "{text}");
        assert_eq!(crate::yaml::to_json(text.as_bytes()).unwrap(), value);
    }

    #[test]
    fn quotes_land_in_their_place_whatever_text_comes_before() {
        let mut dice = fastrand::Rng::with_seed(1);
        let pieces =
            ["é", "日本", "🦀", "\n", "\n\n", " ", "no", "a", "#", ": ", "'", "\"", "\t", "\u{85}", "\u{2028}", "-"];
        for _ in 0..2000 {
            let text: String = (0..dice.usize(..30)).map(|_| pieces[dice.usize(..pieces.len())]).collect();
            let value = json!([text, {text.clone(): "off"}, -1.5, "1.5", "12:30"]);
            let written = write(&value);
            assert!(written.ends_with(" \"off\"\n- -1.5\n- \"1.5\"\n- \"12:30\"\n"), "{text:?}: {written}");
            assert_eq!(serde_yaml::from_str::<Value>(&written).unwrap(), value);
        }
    }
}
