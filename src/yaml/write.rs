//! YAML that readers of both 1.1 and 1.2 take the same way.

use serde_json::Value;

pub fn write(value: &Value) -> String {
    // JSON has only string keys and finite numbers, which is all that the writer could object to.
    let spell = |value: &Value| serde_yaml::to_string(value).unwrap_or_default();
    let plain = spell(value);
    // The writer cannot be told to quote. It does quote a control character, whose escape is then taken out again.
    let escape = |length| "\\x01".repeat(length) + "\"";
    let length = (0..usize::BITS).map(|power| 1 << power).find(|length| !plain.contains(&escape(*length))).unwrap_or(1);
    spell(&marked(value, &"\x01".repeat(length))).replace(&escape(length), "\"")
}

fn marked(value: &Value, mark: &str) -> Value {
    let text = |text: &String| if needs_quotes(text) { format!("{text}{mark}") } else { text.clone() };
    match value {
        Value::String(string) => text(string).into(),
        Value::Array(items) => items.iter().map(|item| marked(item, mark)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, value)| (text(key), marked(value, mark))).collect(),
        other => other.clone(),
    }
}

/// YAML 1.1, which kubectl reads, takes these for booleans, numbers or times.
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
}
