//! How waits and conditions are stored and sent, so that release 1 can read them.
//!
//! Release 1 fails on a reason or a condition type that it does not know, but ignores an unknown field. So `reason`
//! holds a stand-in that release 1 knows, and `exactReason` holds the true reason. Conditions of later types are nested
//! in the first condition's `laterConditions`. `Serialize` writes this form, and only [`Object::to_exact_json`] writes
//! the plain one.

use serde::ser::SerializeSeq;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use super::{
    Condition, ConditionStatus, ConditionType, Conditions, Name, Object, Reason, Ref, Timestamp, Wait, lenient,
};

/// The value of `exactReason`, which is absent where release 1 knows the reason itself.
fn exact_reason(reason: Reason) -> Option<Reason> {
    (reason.stand_in() != reason).then_some(reason)
}

/// Chooses between a stored `reason` and its `exactReason`. A reason from a later release reads as its stand-in. An
/// `exactReason` whose stand-in is not `reason` is ignored, because it was left behind by someone who edited only
/// `reason`.
fn reason_meant(reason: Reason, exact: Option<Reason>) -> Reason {
    exact.filter(|exact| *exact != Reason::Unrecognized && exact.stand_in() == reason).unwrap_or(reason)
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WrittenWait<'a> {
    reason: Reason,
    #[serde(skip_serializing_if = "Option::is_none")]
    exact_reason: Option<Reason>,
    message: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    waiting_for: Option<&'a Ref>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_at: Option<Timestamp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReadWait {
    reason: Reason,
    exact_reason: Option<Reason>,
    message: String,
    #[serde(default, deserialize_with = "lenient::if_known")]
    waiting_for: Option<Box<Ref>>,
    retry_at: Option<Timestamp>,
}

impl Serialize for Wait {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let written = WrittenWait {
            reason: self.reason.stand_in(),
            exact_reason: exact_reason(self.reason),
            message: &self.message,
            waiting_for: self.waiting_for.as_deref(),
            retry_at: self.retry_at,
        };
        written.serialize(to)
    }
}

impl<'de> Deserialize<'de> for Wait {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let ReadWait { reason, exact_reason, message, waiting_for, retry_at } = ReadWait::deserialize(from)?;
        Ok(Self { reason: reason_meant(reason, exact_reason), message, waiting_for, retry_at })
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WrittenCondition<'a> {
    r#type: ConditionType,
    status: ConditionStatus,
    reason: Reason,
    #[serde(skip_serializing_if = "Option::is_none")]
    exact_reason: Option<Reason>,
    message: &'a str,
    last_transition_time: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    waiting_for: Option<&'a Ref>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    later_conditions: Vec<WrittenCondition<'a>>,
}

impl<'a> WrittenCondition<'a> {
    fn of(condition: &'a Condition) -> Self {
        Self {
            r#type: condition.r#type,
            status: condition.status,
            reason: condition.reason.stand_in(),
            exact_reason: exact_reason(condition.reason),
            message: &condition.message,
            last_transition_time: condition.last_transition_time,
            waiting_for: condition.waiting_for.as_deref(),
            retry_at: condition.retry_at,
            later_conditions: Vec::new(),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReadCondition {
    r#type: Name,
    status: ConditionStatus,
    reason: Reason,
    exact_reason: Option<Reason>,
    #[serde(default)]
    message: Box<str>,
    last_transition_time: Timestamp,
    #[serde(default, deserialize_with = "lenient::if_known")]
    waiting_for: Option<Box<Ref>>,
    retry_at: Option<Timestamp>,
    #[serde(default, deserialize_with = "lenient::known_items")]
    later_conditions: Vec<ReadCondition>,
}

impl ReadCondition {
    /// None if its type came after this release.
    fn known(self) -> Option<Condition> {
        let name = serde::de::value::StrDeserializer::<serde::de::value::Error>::new(&self.r#type);
        Some(Condition {
            r#type: ConditionType::deserialize(name).ok()?,
            status: self.status,
            reason: reason_meant(self.reason, self.exact_reason),
            message: self.message,
            last_transition_time: self.last_transition_time,
            waiting_for: self.waiting_for,
            retry_at: self.retry_at,
        })
    }
}

/// Every planned record has `Ready`, so there is a condition in which to nest those of later types.
impl Serialize for Conditions {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let is_later = |condition: &&Condition| !condition.r#type.is_of_release_1();
        let mut later: Vec<_> = self.iter().filter(is_later).map(WrittenCondition::of).collect();
        let mut list = to.serialize_seq(None)?;
        for condition in self.iter().filter(|condition| !is_later(condition)) {
            let later_conditions = std::mem::take(&mut later);
            list.serialize_element(&WrittenCondition { later_conditions, ..WrittenCondition::of(condition) })?;
        }
        list.end()
    }
}

impl<'de> Deserialize<'de> for Conditions {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let all = Vec::<ReadCondition>::deserialize(from)?;
        let mut conditions = Vec::with_capacity(all.len());
        let mut later = Vec::new();
        for mut read in all {
            later.append(&mut read.later_conditions);
            conditions.extend(read.known());
        }
        conditions.extend(later.into_iter().filter_map(ReadCondition::known));
        Ok(Self(conditions))
    }
}

impl Object {
    /// Whether [`Self::to_exact_json`] differs from what `Serialize` writes.
    pub fn has_stand_ins(&self) -> bool {
        let is_later = |it: &Condition| !it.r#type.is_of_release_1() || it.reason.stand_in() != it.reason;
        self.conditions().iter().any(is_later)
    }

    /// The record as users see it, with every condition in the list under its own reason. Release 1 cannot read this.
    pub fn to_exact_json(&self) -> Value {
        let mut record = json!(self);
        if self.has_stand_ins() {
            record["status"]["conditions"] = self.conditions().iter().map(|condition| json!(condition)).collect();
        }
        record
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::{Key, Kind, Node, NodeSpec};

    fn cloned_and_fenced() -> Object {
        let mut node = Node::new(&Key::global("a"), NodeSpec::default());
        let conditions = &mut node.status.conditions;
        conditions.set(ConditionType::Ready, Err(Wait::new(Reason::FencedButHeard, "heard")), Timestamp::default());
        conditions.set(ConditionType::Unique, Err(Wait::new(Reason::ClonedAgent, "twice")), Timestamp::default());
        conditions.set(ConditionType::Drained, Ok(()), Timestamp::default());
        node.into()
    }

    fn types_and_reasons(record: &Value) -> Vec<String> {
        let conditions = record["status"]["conditions"].as_array().unwrap().iter();
        conditions.map(|it| format!("{} {}", it["type"].as_str().unwrap(), it["reason"].as_str().unwrap())).collect()
    }

    #[test]
    fn release_1_finds_only_what_it_knows_and_this_one_finds_everything() {
        let node = cloned_and_fenced();
        let stored = json!(node);
        assert_eq!(types_and_reasons(&stored), ["Ready Fenced", "Drained AsWanted"]);
        assert_eq!(Object::deserialize_as(Kind::Node, stored).unwrap(), node);
    }

    #[test]
    fn users_see_the_exact_conditions_and_can_send_them_back() {
        let node = cloned_and_fenced();
        let shown = node.to_exact_json();
        assert_eq!(types_and_reasons(&shown), ["Ready FencedButHeard", "Drained AsWanted", "Unique ClonedAgent"]);
        assert_eq!(Object::deserialize_as(Kind::Node, shown).unwrap(), node);
    }

    #[test]
    fn every_reason_survives_a_report() {
        for reason in Reason::ALL.iter().copied().filter(|reason| *reason != Reason::Unrecognized) {
            let wait = Wait::new(reason, "why");
            assert_eq!(json!(wait)["reason"], json!(reason.stand_in()));
            assert_eq!(Wait::deserialize(json!(wait)).unwrap(), wait);
        }
    }

    #[test]
    fn what_a_later_release_adds_is_passed_over() {
        let condition = |r#type: &str, reason: &str| json!({"type": r#type, "status": "False", "reason": reason, "lastTransitionTime": Timestamp::default()});
        let mut ready = condition("Ready", "NodeLost");
        ready["exactReason"] = json!("PoweredOff");
        ready["waitingFor"] = json!({"kind": "PowerSwitch", "name": "a"});
        ready["laterConditions"] = json!([condition("Powered", "Refused"), {"type": "Odd"}]);
        let list = json!([ready, condition("Drained", "Teleporting"), condition("Cooled", "Refused")]);
        let read = Conditions::deserialize(list).unwrap();
        let found: Vec<_> = read.iter().map(|it| (it.r#type, it.reason)).collect();
        assert_eq!(found, [(ConditionType::Ready, Reason::NodeLost), (ConditionType::Drained, Reason::Unrecognized)]);
    }

    #[test]
    fn an_edit_of_the_reason_alone_takes_effect() {
        let edited = json!({"reason": "NodeLost", "exactReason": "FencedButHeard", "message": ""});
        assert_eq!(Wait::deserialize(edited).unwrap().reason, Reason::NodeLost);
    }
}
