//! Label and field selectors, in Kubernetes' syntax.

use std::str::FromStr;

use super::{Labels, Name, limits};

/// Requirements that must all hold. With none, it selects everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector(Vec<Term>);

#[derive(Clone, Debug, PartialEq)]
struct Term {
    key: Name,
    test: Test,
}

#[derive(Clone, Debug, PartialEq)]
enum Test {
    In(Vec<Name>),
    /// Also holds where the key is absent.
    NotIn(Vec<Name>),
    Present,
    Absent,
}

impl Selector {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = &Name> {
        self.0.iter().map(|term| &term.key)
    }

    /// The one value that `key` must have, where there is one. It lets a caller use an index.
    pub fn exact(&self, key: &str) -> Option<&Name> {
        self.0.iter().find_map(|term| match &term.test {
            Test::In(values) if term.key == key && values.len() == 1 => values.first(),
            _ => None,
        })
    }

    pub fn matches(&self, value_of: impl Fn(&str) -> Option<Name>) -> bool {
        self.0.iter().all(|term| match (&term.test, value_of(&term.key)) {
            (Test::In(values), value) => value.is_some_and(|value| values.contains(&value)),
            (Test::NotIn(values), value) => value.is_none_or(|value| !values.contains(&value)),
            (Test::Present, value) => value.is_some(),
            (Test::Absent, value) => value.is_none(),
        })
    }

    pub fn matches_labels(&self, labels: &Labels) -> bool {
        self.matches(|key| labels.get(key).cloned())
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_set = false;
        let separates = |c| {
            in_set = c == '(' || in_set && c != ')';
            c == ',' && !in_set
        };
        let written: Vec<_> = text.split(separates).take(limits::SELECTOR_TERMS + 1).collect();
        if written.len() > limits::SELECTOR_TERMS {
            return Err(format!("a selector may have at most {} requirements", limits::SELECTOR_TERMS));
        }
        let terms = written.into_iter().map(|text| {
            term(text.trim()).ok_or_else(|| {
                format!("{text:?} is not a requirement; write key=value, key!=value, key in (a,b), key or !key")
            })
        });
        terms.collect::<Result<_, _>>().map(Self)
    }
}

fn term(text: &str) -> Option<Term> {
    if let Some(key) = text.strip_prefix('!') {
        return Some(Term { key: word(key).filter(|key| !key.is_empty())?, test: Test::Absent });
    }
    let (key, rest) = text.split_at(text.find(|c| !is_word_character(c)).unwrap_or(text.len()));
    let rest = rest.trim_start();
    let test = if rest.is_empty() {
        Test::Present
    } else if let Some(value) = rest.strip_prefix("!=") {
        Test::NotIn(vec![word(value)?])
    } else if let Some(value) = rest.strip_prefix("==").or_else(|| rest.strip_prefix('=')) {
        Test::In(vec![word(value)?])
    } else if let Some(values) = rest.strip_prefix("notin") {
        Test::NotIn(set(values)?)
    } else {
        Test::In(set(rest.strip_prefix("in")?)?)
    };
    (!key.is_empty()).then(|| Term { key: key.into(), test })
}

fn set(text: &str) -> Option<Vec<Name>> {
    text.trim().strip_prefix('(')?.strip_suffix(')')?.split(',').map(word).collect()
}

fn word(text: &str) -> Option<Name> {
    text.trim().chars().all(is_word_character).then(|| text.trim().into())
}

fn is_word_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_./:".contains(c)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_operator_selects_as_in_kubernetes() {
        let labels = Labels::from([("app".into(), "db".into()), ("example.com/empty".into(), "".into())]);
        let selects = |text: &str| text.parse::<Selector>().unwrap().matches_labels(&labels);
        for text in ["", "app=db", "app == db", "app", "!x", "x!=1", "x notin (1)", "app in (a, db),example.com/empty="]
        {
            assert!(selects(text), "{text}");
        }
        for text in ["app=web", "app!=db", "!app", "x", "x=", "x in (1)", "app notin (db)", "app=db,x"] {
            assert!(!selects(text), "{text}");
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for text in ["=a", "a=b,", "a b", "a in b", "a in (b", "!", "!a=b", "a=b=c", "a>1", &["a"; 101].join(",")] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_selector_holds_when_each_written_requirement_does(
            labels in prop::collection::btree_map("[ab]", "[xy]?", 0..3),
            terms in prop::collection::vec(("[abc]", 0..6, "[xy]?", "[xyz]", " ?"), 1..4),
        ) {
            let (written, holds): (Vec<_>, Vec<_>) = terms.iter().map(|(key, operator, one, two, gap)| {
                let value = labels.get(key);
                let listed = value == Some(one) || value == Some(two);
                match operator {
                    0 => (format!("{key}{gap}={gap}{one}"), value == Some(one)),
                    1 => (format!("{key}{gap}!={one}"), value != Some(one)),
                    2 => (format!("{key} in{gap}({one},{gap}{two})"), listed),
                    3 => (format!("{key} notin ({one},{two}{gap})"), !listed),
                    4 => (format!("{gap}{key}"), value.is_some()),
                    _ => (format!("!{gap}{key}"), value.is_none()),
                }
            }).unzip();
            let selector: Selector = written.join(",").parse().unwrap();
            prop_assert_eq!(selector.matches(|key| labels.get(key).map(Name::from)), !holds.contains(&false));
        }

        #[test]
        fn any_text_is_read_or_refused_with_advice(text in "(in|notin|[a=!(), é]){0,12}") {
            match text.parse::<Selector>() {
                Ok(selector) => prop_assert!(selector.keys().all(|key| !key.is_empty() && text.contains(key.as_str()))),
                Err(message) => prop_assert!(message.contains("write key=value")),
            }
        }
    }
}
