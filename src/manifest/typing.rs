//! Gives each unquoted value the type of its field, so that the type of `no` or `1.10` is never guessed from its
//! spelling.

use serde_json::Value;

use crate::api::FieldError;
use crate::yaml::{Content, Element};

/// Converts `element` to JSON with the types in `schema`. A value that does not fit the schema is typed by its spelling
/// and passed on, so that `api::parse` refuses it with its own message.
pub fn typed(element: &Element, schema: &Value, at: &str, faults: &mut Vec<FieldError>) -> Value {
    let expected = schema["type"].as_str().unwrap_or_default();
    match &element.content {
        Content::Plain(text) => {
            let value = match expected {
                "string" if element.is_null() && !text.is_empty() => {
                    Err(format!("{text} is ambiguous here; quote it if it is text, or write \"\" for none"))
                }
                "string" => Ok(Some(text.as_str().into())),
                "integer" => integer(text),
                "boolean" => Ok(boolean(text).map(Value::Bool)),
                _ => Ok(None),
            };
            value
                .map_err(|message| faults.push(FieldError::new(at, message)))
                .ok()
                .flatten()
                .unwrap_or_else(|| element.to_json())
        }
        // Templates and spreadsheets quote every value, and a quoted number or boolean is not ambiguous in these
        // fields.
        Content::Quoted(text) if expected == "integer" => {
            integer(text).ok().flatten().unwrap_or_else(|| element.to_json())
        }
        Content::Quoted(text) if expected == "boolean" => text.parse().map_or_else(|_| element.to_json(), Value::Bool),
        Content::Quoted(text) => text.as_str().into(),
        Content::List(items) => {
            let item = |(index, item)| typed(item, &schema["items"], &format!("{at}[{index}]"), faults);
            items.iter().enumerate().map(item).collect()
        }
        // A list of one may be written as its item.
        Content::Map(_) if expected == "array" => typed(element, &schema["items"], at, faults),
        Content::Map(entries) => {
            let mut fields = serde_json::Map::new();
            for entry in entries {
                let schema = match schema["properties"].get(&entry.key) {
                    Some(_) if entry.value.is_null() => continue,
                    Some(field) => field,
                    None => &schema["additionalProperties"],
                };
                let at = if at.is_empty() { entry.key.clone() } else { format!("{at}.{}", entry.key) };
                let value = match typed(&entry.value, schema, &at, faults) {
                    // A null would read as absent, and hide a key that is misspelt or wrongly indented.
                    Value::Null if *schema == false => "".into(),
                    value => value,
                };
                fields.insert(entry.key.clone(), value);
            }
            fields.into()
        }
    }
}

fn integer(text: &str) -> Result<Option<Value>, String> {
    let digits = text.replace('_', "");
    let number = match (digits.strip_prefix("0x"), digits.strip_prefix("0o")) {
        (Some(hex), _) => i64::from_str_radix(hex, 16),
        (_, Some(octal)) => i64::from_str_radix(octal, 8),
        _ => match digits.strip_suffix(".0").unwrap_or(&digits).parse() {
            Ok(8..) if digits.starts_with('0') => {
                return Err(format!("{text} is ambiguous, as some tools read it as octal; drop the leading zero"));
            }
            decimal => decimal,
        },
    };
    Ok(number.ok().map(Value::from))
}

/// Accepts every spelling of a boolean in YAML 1.1, because that is the version that kubectl reads.
fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "y" | "on" => Some(true),
        "false" | "no" | "n" | "off" => Some(false),
        _ => None,
    }
}
