//! The part of kubectl's JSONPath that picks values: fields, indexes, `[*]` and `[?(@.field=="text")]`.

use std::str::FromStr;

use serde_json::Value;

#[derive(Clone, Debug, PartialEq)]
pub struct Path(Vec<Segment>);

#[derive(Clone, Debug, PartialEq)]
enum Segment {
    Field(String),
    /// A negative index counts from the end.
    Index(isize),
    Each,
    Where(Path, String),
}

impl FromStr for Path {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let refuse = || format!("{text:?} is not a path; write it like .status.ready or .items[*].metadata.name");
        let mut rest = text.trim().trim_start_matches('$');
        let mut segments = Vec::new();
        while !rest.is_empty() {
            let (segment, after) = next_segment(rest).ok_or_else(refuse)?;
            segments.push(segment);
            rest = after;
        }
        if segments.is_empty() { Err(refuse()) } else { Ok(Self(segments)) }
    }
}

fn next_segment(text: &str) -> Option<(Segment, &str)> {
    if let Some(filter) = text.strip_prefix("[?(@") {
        let (filter, rest) = filter.split_once(")]")?;
        let (path, wanted) = filter.split_once("==")?;
        return Some((Segment::Where(path.parse().ok()?, unquoted(wanted.trim()).into()), rest));
    }
    if let Some(subscript) = text.strip_prefix('[') {
        let (subscript, rest) = subscript.split_once(']')?;
        let segment = match subscript {
            "*" => Segment::Each,
            _ if unquoted(subscript) != subscript => Segment::Field(unquoted(subscript).replace("\\.", ".")),
            _ => Segment::Index(subscript.parse().ok()?),
        };
        return Some((segment, rest));
    }
    let text = text.strip_prefix('.')?;
    let end = text.match_indices(['.', '[']).map(|(at, _)| at).find(|at| !text[..*at].ends_with('\\'));
    match text.split_at(end.unwrap_or(text.len())) {
        ("", _) => None,
        ("*", rest) => Some((Segment::Each, rest)),
        (field, rest) => Some((Segment::Field(field.replace("\\.", ".")), rest)),
    }
}

pub fn unquoted(text: &str) -> &str {
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}

impl Path {
    /// Each value found, spelled as kubectl prints it.
    pub fn texts(&self, root: &Value) -> Vec<String> {
        let found = self
            .0
            .iter()
            .fold(vec![root], |values, segment| values.into_iter().flat_map(|v| segment.take(v)).collect());
        found.into_iter().map(|value| value.as_str().map_or_else(|| value.to_string(), String::from)).collect()
    }
}

impl Segment {
    fn take<'a>(&self, value: &'a Value) -> Vec<&'a Value> {
        match (self, value) {
            (Self::Field(field), _) => value.get(field).into_iter().collect(),
            (Self::Index(index @ 0..), Value::Array(items)) => items.get(index.unsigned_abs()).into_iter().collect(),
            (Self::Index(index), Value::Array(items)) => {
                items.iter().nth_back(index.unsigned_abs() - 1).into_iter().collect()
            }
            (Self::Each, Value::Array(items)) => items.iter().collect(),
            (Self::Each, Value::Object(fields)) => fields.values().collect(),
            (Self::Where(path, wanted), Value::Array(items)) => {
                items.iter().filter(|item| path.texts(item).contains(wanted)).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// Text with `{.paths}` and `{"\n"}` in it.
#[derive(Clone, Debug, PartialEq)]
pub struct Template(Vec<(String, Option<Path>)>);

impl FromStr for Template {
    type Err = String;

    fn from_str(mut text: &str) -> Result<Self, String> {
        let mut parts = Vec::new();
        while let Some((before, rest)) = text.split_once('{') {
            let (inner, after) = rest.split_once('}').ok_or("a { is not closed")?;
            parts.push(match serde_json::from_str::<String>(inner) {
                Ok(literal) => (format!("{before}{literal}"), None),
                Err(_) => (before.into(), Some(inner.parse()?)),
            });
            text = after;
        }
        parts.push((text.into(), None));
        Ok(Self(parts))
    }
}

impl Template {
    pub fn fill(&self, root: &Value) -> String {
        let found = |path: &Option<Path>| path.as_ref().map(|path| path.texts(root).join(" ")).unwrap_or_default();
        self.0.iter().map(|(text, path)| format!("{text}{}", found(path))).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn templates_pick_values_as_kubectl_does() {
        let root = json!({"labels": {"a.b/c": "x"}, "items": [{"type": "A", "n": 1}, {"type": "B", "n": [2]}]});
        for (template, filled) in [
            (r"{.labels.a\.b/c} {.labels['a.b/c']}", "x x"),
            (r#"{.items[*].type}{"\n"}"#, "A B\n"),
            (r#"n={.items[?(@.type=="A")].n}"#, "n=1"),
            ("{.items[-1].n}{.items[2].n}{.absent}", "[2]"),
        ] {
            assert_eq!(template.parse::<Template>().unwrap().fill(&root), filled);
        }
        for bad in ["{.a", "{range .items[*]}", "{..a}", "{.a[}", "{}"] {
            assert!(bad.parse::<Template>().is_err(), "{bad}");
        }
    }
}
