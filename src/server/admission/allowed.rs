//! A list of the fields that are allowed in some JSON.

use std::collections::BTreeMap;

use serde_json::Value;

/// Fields by their paths, with their values.
pub type Fields = BTreeMap<String, Value>;

/// What is allowed at one place. Lists count as their items.
#[derive(Clone, Default)]
pub struct Allowed {
    everything: bool,
    value: Option<&'static str>,
    fields: BTreeMap<&'static str, Allowed>,
}

impl Allowed {
    /// Each word is a path. It allows that field with all that is below it, or only the value after `=`.
    pub fn of(words: &'static str) -> Self {
        let mut allowed = Self::default();
        for word in words.split(' ') {
            match word.split_once('=') {
                Some((path, value)) => allowed.at(path).value = Some(value),
                None => allowed.at(word).everything = true,
            }
        }
        allowed
    }

    pub fn with(mut self, path: &'static str, inner: &Self) -> Self {
        *self.at(path) = inner.clone();
        self
    }

    fn at(&mut self, path: &'static str) -> &mut Self {
        path.split('.').fold(self, |place, name| place.fields.entry(name).or_default())
    }

    fn allows(&self, value: &Value) -> bool {
        match value {
            _ if self.everything || self.value.is_some_and(|only| value == only) => true,
            Value::Array(items) => items.iter().all(|item| self.allows(item)),
            Value::Object(fields) => fields
                .iter()
                .all(|(name, value)| self.fields.get(name.as_str()).is_some_and(|inner| inner.allows(value))),
            _ => false,
        }
    }

    /// What is not allowed in `value`, which is at `path`.
    pub fn unlisted(&self, value: &Value, path: &str) -> Fields {
        match value {
            _ if self.allows(value) => Fields::new(),
            Value::Array(items) => items
                .iter()
                .enumerate()
                .flat_map(|(index, item)| self.unlisted(item, &format!("{path}[{index}]")))
                .collect(),
            Value::Object(fields) => {
                let in_field = |(name, value): (&String, &Value)| match self.fields.get(name.as_str()) {
                    Some(inner) => inner.unlisted(value, &format!("{path}.{name}")),
                    None => [(format!("{path}.{name}"), value.clone())].into(),
                };
                fields.iter().flat_map(in_field).collect()
            }
            _ => [(path.into(), value.clone())].into(),
        }
    }
}
