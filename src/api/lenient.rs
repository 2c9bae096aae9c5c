//! Reading descriptive values that a later release may have added to. Never use these for a value that safety rests on.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// The value, or none if this release does not know it.
pub fn if_known<'de, D: Deserializer<'de>, T: DeserializeOwned>(from: D) -> Result<Option<T>, D::Error> {
    Ok(T::deserialize(Value::deserialize(from)?).ok())
}

/// The items of a list that this release knows.
pub fn known_items<'de, D, T, List>(from: D) -> Result<List, D::Error>
where
    D: Deserializer<'de>,
    T: DeserializeOwned,
    List: FromIterator<T>,
{
    let items = Vec::<Value>::deserialize(from)?;
    Ok(items.into_iter().filter_map(|item| T::deserialize(item).ok()).collect())
}
