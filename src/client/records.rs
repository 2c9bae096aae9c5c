//! Calls that take and give records.

use serde_json::{Value, json};

use super::{Call, Client, Query, Result, path_of};
use crate::api::{Key, Kind, Object, Record, Ref, Spec};

impl Client {
    pub async fn get<S: Spec>(&self, key: &Key) -> Result<Record<S>> {
        self.json(Call::get(path_of(&Ref::new(S::KIND, key)))).await
    }

    /// The record's JSON as the server sent it, or `None` if there is no such record.
    pub async fn find(&self, record: &Ref) -> Result<Option<Value>> {
        match self.json(Call::get(path_of(record))).await {
            Err(error) if error.is_not_found() => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub async fn object(&self, record: &Ref) -> Result<Object> {
        decode(record.kind, self.json(Call::get(path_of(record))).await?)
    }

    pub async fn objects(&self, query: &Query) -> Result<Vec<Object>> {
        items(self.json(query.call()).await?).into_iter().map(|item| decode(query.kind, item)).collect()
    }

    pub async fn list<S: Spec>(&self, query: &Query) -> Result<Vec<Record<S>>> {
        Ok(self.objects(query).await?.iter().filter_map(S::find_in).map(|record| Record::clone(record)).collect())
    }

    pub async fn create<S: Spec>(&self, record: &Record<S>) -> Result<Record<S>> {
        self.json(Call::post(Query::all(S::KIND).within(&record.metadata.namespace).path()).body(record)).await
    }

    /// Fails as [`Self::create`] would, and stores nothing.
    pub async fn try_create<S: Spec>(&self, record: &Record<S>) -> Result<()> {
        let path = Query::all(S::KIND).within(&record.metadata.namespace).path();
        self.json::<Value>(Call::post(path).body(record).dry_run(true)).await.map(drop)
    }

    /// Applies a JSON merge patch.
    pub async fn patch<S: Spec>(&self, key: &Key, patch: &Value) -> Result<Record<S>> {
        self.json(Call::merge_patch(path_of(&Ref::new(S::KIND, key)), patch)).await
    }

    /// Asks for deletion. The record lingers while it has finalizers.
    pub async fn delete(&self, record: &Ref) -> Result<Value> {
        self.json(Call::delete(path_of(record))).await
    }
}

/// The records of a list.
pub fn items(mut list: Value) -> Vec<Value> {
    if let Some(Value::Array(items)) = list.get_mut("items").map(Value::take) { items } else { Vec::new() }
}

/// Reads a record as the API serves it, which for an event is the core `v1` form.
pub fn decode(kind: Kind, served: Value) -> Result<Object> {
    let record = if kind == Kind::Event {
        let about = &served["involvedObject"];
        json!({"metadata": served["metadata"], "spec": {
            "about": about,
            "aboutUid": about["uid"],
            "type": served["type"],
            "reason": served["reason"],
            "message": served["message"],
            "count": served["count"],
            "lastSeen": served["lastTimestamp"],
        }})
    } else {
        served
    };
    // Through text, so that no further parser is compiled for every kind.
    Ok(Object::deserialize_as(kind, &mut serde_json::Deserializer::from_str(&record.to_string()))?)
}
