//! How a case ends, and the report of a whole check.

use std::io;
use std::time::{Duration, Instant};

use quick_xml::Writer;
use serde::Serialize;

use super::survey::Survey;
use crate::api::Name;
use crate::client;

/// Why a case has stopped before its end.
pub enum Stop {
    Skipped(String),
    /// The driver has turned a request down. That is a failure, unless the case asked for something optional.
    Refused(String),
    Failed(String),
    /// A controller or a node has failed, which says nothing about the driver.
    Outage(String),
}

impl Stop {
    /// Reads a refusal as the lack of a feature that CSI has no way to advertise.
    pub fn unless_refused(self) -> Self {
        match self {
            Self::Refused(why) => Self::Skipped(why),
            other => other,
        }
    }
}

impl From<client::Error> for Stop {
    fn from(error: client::Error) -> Self {
        if error.is_transient() { Self::Outage(error.to_string()) } else { Self::Failed(error.to_string()) }
    }
}

pub type Result<T> = std::result::Result<T, Stop>;

/// A case that passes says what it has seen.
pub type Outcome = Result<String>;

pub fn skip<T>(why: impl Into<String>) -> Result<T> {
    Err(Stop::Skipped(why.into()))
}

pub fn fail<T>(why: impl Into<String>) -> Result<T> {
    Err(Stop::Failed(why.into()))
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Passed,
    Skipped,
    Failed,
}

impl Verdict {
    pub fn of(outcome: &Outcome) -> Self {
        match outcome {
            Ok(_) => Self::Passed,
            Err(Stop::Skipped(_)) => Self::Skipped,
            Err(Stop::Refused(_) | Stop::Failed(_) | Stop::Outage(_)) => Self::Failed,
        }
    }
}

#[derive(Serialize)]
pub struct Step {
    pub name: &'static str,
    #[serde(rename = "result")]
    pub verdict: Verdict,
    pub seconds: f64,
    pub message: String,
}

impl Step {
    pub fn new(name: &'static str, began: Instant, outcome: Outcome) -> Self {
        let verdict = Verdict::of(&outcome);
        let message = match outcome {
            Ok(message) | Err(Stop::Skipped(message) | Stop::Refused(message) | Stop::Failed(message)) => message,
            Err(Stop::Outage(cause)) => format!("the driver cannot be judged: {cause}"),
        };
        Self { name, verdict, seconds: seconds(began.elapsed()), message }
    }
}

fn seconds(length: Duration) -> f64 {
    length.as_millis() as f64 / 1000.0
}

#[derive(Serialize)]
pub struct Report {
    pub plugin: Name,
    pub provider: Name,
    pub version: Name,
    pub seconds: f64,
    #[serde(rename = "cases")]
    pub steps: Vec<Step>,
}

impl Report {
    pub(super) fn new(survey: &Survey, took: Duration, steps: Vec<Step>) -> Self {
        let status = &survey.plugin.status;
        let (provider, version) = (status.provider.clone(), status.version.clone());
        Self { plugin: survey.plugin.name().clone(), provider, version, seconds: seconds(took), steps }
    }

    pub fn count(&self, verdict: Verdict) -> usize {
        self.steps.iter().filter(|step| step.verdict == verdict).count()
    }

    pub fn to_junit(&self) -> io::Result<Vec<u8>> {
        let suite = format!("plugin/{}", self.plugin);
        let totals = [
            ("tests", self.steps.len().to_string()),
            ("failures", self.count(Verdict::Failed).to_string()),
            ("skipped", self.count(Verdict::Skipped).to_string()),
            ("time", self.seconds.to_string()),
        ];
        let mut xml = Writer::new_with_indent(Vec::new(), ' ', 2);
        xml.create_element("testsuite")
            .with_attribute(("name", suite.as_str()))
            .with_attributes(totals.iter().map(|(name, value)| (*name, value.as_str())))
            .write_inner_content(|xml| self.steps.iter().try_for_each(|step| write_case(xml, &suite, step)))?;
        Ok([xml.into_inner(), b"\n".into()].concat())
    }
}

fn write_case(xml: &mut Writer<Vec<u8>>, suite: &str, step: &Step) -> io::Result<()> {
    let time = step.seconds.to_string();
    let case =
        xml.create_element("testcase").with_attributes([("classname", suite), ("name", step.name), ("time", &time)]);
    let tag = match step.verdict {
        Verdict::Passed => return case.write_empty().map(drop),
        Verdict::Skipped => "skipped",
        Verdict::Failed => "failure",
    };
    // XML cannot hold most control characters, even escaped.
    let message = step.message.replace(|it: char| it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}'), " ");
    let explain =
        |xml: &mut Writer<_>| xml.create_element(tag).with_attribute(("message", &*message)).write_empty().map(drop);
    case.write_inner_content(explain).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drivers_words_stay_text_in_junit() {
        let step = |name, outcome| Step { seconds: 1.5, ..Step::new(name, Instant::now(), outcome) };
        let steps = vec![step("a", Ok("fine".into())), step("b", skip("no")), step("c", fail("\"/><x>&\x1b"))];
        let report = Report { plugin: "p".into(), provider: "d".into(), version: "1".into(), seconds: 4.5, steps };
        let expected = r#"<testsuite name="plugin/p" tests="3" failures="1" skipped="1" time="4.5">
  <testcase classname="plugin/p" name="a" time="1.5"/>
  <testcase classname="plugin/p" name="b" time="1.5">
    <skipped message="no"/>
  </testcase>
  <testcase classname="plugin/p" name="c" time="1.5">
    <failure message="&quot;/&gt;&lt;x&gt;&amp; "/>
  </testcase>
</testsuite>
"#;
        assert_eq!(String::from_utf8(report.to_junit().unwrap()).unwrap(), expected);
    }
}
