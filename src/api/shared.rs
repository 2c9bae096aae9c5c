//! A value that most records leave empty, or have in common with others.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Reads and writes as a `T`. It takes one word while it is empty, and is copied only when it is written to while shared.
/// A controller holds every record in memory, and the smallest map takes half a kilobyte.
pub struct Shared<T>(Option<Arc<T>>);

/// A type whose default can be lent without being allocated.
pub trait Blank: Clone + Default + PartialEq + 'static {
    fn blank() -> &'static Self;

    /// Drops the spare capacity that parsing leaves.
    fn trimmed(self) -> Self {
        self
    }
}

impl<T: Clone + PartialEq + 'static> Blank for Vec<T> {
    fn blank() -> &'static Self {
        const { &Vec::new() }
    }

    fn trimmed(self) -> Self {
        self.into_boxed_slice().into()
    }
}

impl<K: Clone + PartialEq + 'static, V: Clone + PartialEq + 'static> Blank for BTreeMap<K, V> {
    fn blank() -> &'static Self {
        const { &BTreeMap::new() }
    }
}

impl<T: Clone + PartialEq + 'static> Blank for Option<T> {
    fn blank() -> &'static Self {
        &None
    }
}

impl<T: Blank> Shared<T> {
    /// Makes this point to the value of `other`, if the two are equal.
    pub fn share_with(&mut self, other: &Self) {
        if !std::ptr::eq::<T>(&**self, &**other) && self == other {
            *self = other.clone();
        }
    }

    pub fn into_inner(self) -> T {
        self.0.map(Arc::unwrap_or_clone).unwrap_or_default()
    }
}

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Blank> From<T> for Shared<T> {
    fn from(value: T) -> Self {
        Self((value != *T::blank()).then(|| Arc::new(value)))
    }
}

impl<T: Blank> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_deref().unwrap_or_else(|| T::blank())
    }
}

impl<T: Blank> DerefMut for Shared<T> {
    fn deref_mut(&mut self) -> &mut T {
        Arc::make_mut(self.0.get_or_insert_default())
    }
}

impl<T: Blank> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq::<T>(&**self, &**other) || **self == **other
    }
}

impl<T: Blank + fmt::Debug> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        T::fmt(self, f)
    }
}

impl<Item, T: Blank + FromIterator<Item>> FromIterator<Item> for Shared<T> {
    fn from_iter<I: IntoIterator<Item = Item>>(items: I) -> Self {
        T::from_iter(items).into()
    }
}

impl<'a, T: Blank> IntoIterator for &'a Shared<T>
where
    &'a T: IntoIterator,
{
    type Item = <&'a T as IntoIterator>::Item;
    type IntoIter = <&'a T as IntoIterator>::IntoIter;

    fn into_iter(self) -> Self::IntoIter {
        (**self).into_iter()
    }
}

impl<T: Blank + Serialize> Serialize for Shared<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        T::serialize(self, to)
    }
}

impl<'de, T: Blank + Deserialize<'de>> Deserialize<'de> for Shared<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        T::deserialize(from).map(|parsed| parsed.trimmed().into())
    }
}

impl<T: JsonSchema> JsonSchema for Shared<T> {
    fn inline_schema() -> bool {
        T::inline_schema()
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn schema_id() -> Cow<'static, str> {
        T::schema_id()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        T::json_schema(generator)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_to_a_shared_value_leaves_the_others_as_they_were() {
        let first = Shared::from(vec![1]);
        let mut second = Shared::from(vec![1]);
        second.share_with(&first);
        assert!(std::ptr::eq(&*first, &*second));
        second.push(2);
        assert_eq!((&first[..], &second[..]), (&[1][..], &[1, 2][..]));
        second.share_with(&first);
        assert_eq!(*second, [1, 2]);
    }

    #[test]
    fn a_value_that_was_emptied_equals_one_that_never_had_anything() {
        let mut emptied = Shared::from(vec![1]);
        emptied.clear();
        assert_eq!(emptied, Shared::default());
        assert_eq!(serde_json::to_string(&Shared::<Vec<u8>>::default()).unwrap(), "[]");
    }
}
