//! All that commands print. Text from users and plugins passes through here, and cannot carry control characters.

use std::fmt::{Display, Write as _};
use std::io::{self, IsTerminal, Write};
use std::sync::{LazyLock, OnceLock};

use rustix::event::{PollFd, PollFlags, poll};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::screen;

/// The first failure to write to standard output. Commands carry on after it, so that a closed pipe never leaves a
/// change half made.
static FAILURE: OnceLock<io::Error> = OnceLock::new();

/// Prints a line of the command's result.
macro_rules! say {
    ($($format:tt)*) => { $crate::cli::terminal::out::print(&$crate::cli::terminal::out::Line::from(format!($($format)*))) };
}

/// Prints a line that is not part of the result to standard error.
macro_rules! note {
    ($($format:tt)*) => { $crate::cli::terminal::out::eprint(&$crate::cli::terminal::out::Line::from(format!($($format)*))) };
}

pub(crate) use note;
pub(crate) use say;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    Plain,
    Strong,
    Faint,
    Good,
    Waiting,
    Bad,
    Accent,
}

impl Tone {
    fn code(self) -> Option<u8> {
        match self {
            Self::Plain => None,
            Self::Strong => Some(1),
            Self::Faint => Some(2),
            Self::Bad => Some(31),
            Self::Good => Some(32),
            Self::Waiting => Some(33),
            Self::Accent => Some(36),
        }
    }
}

/// A line of text whose parts each have a [`Tone`].
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Line(Vec<(Tone, String)>);

impl<T: AsRef<str>> From<T> for Line {
    fn from(text: T) -> Self {
        Self::new(Tone::Plain, text.as_ref())
    }
}

impl Line {
    pub fn new(tone: Tone, text: impl Display) -> Self {
        Self::default().and(tone, text)
    }

    pub fn and(mut self, tone: Tone, text: impl Display) -> Self {
        self.0.push((tone, escape(&text.to_string(), is_unsafe)));
        self
    }

    pub fn then(mut self, more: Line) -> Self {
        self.0.extend(more.0);
        self
    }

    pub fn width(&self) -> usize {
        self.0.iter().map(|(_, text)| text.width()).sum()
    }

    /// Puts the text on one row, and cuts it to be no wider than `columns`.
    pub fn fitted(mut self, mut columns: usize) -> Self {
        for (_, text) in &mut self.0 {
            let mut fitted = String::new();
            for character in text.chars().map(|c| if c == '\n' || c == '\t' { ' ' } else { c }) {
                columns = columns.saturating_sub(character.width().unwrap_or(0));
                if columns > 0 {
                    fitted.push(character);
                }
            }
            *text = fitted;
        }
        self
    }

    pub fn render(&self, in_colour: bool) -> String {
        let mut rendered = String::new();
        for (tone, text) in &self.0 {
            match tone.code().filter(|_| in_colour) {
                Some(code) => drop(write!(rendered, "\x1b[{code}m{text}\x1b[0m")),
                None => rendered.push_str(text),
            }
        }
        rendered
    }
}

fn is_control(character: char) -> bool {
    character.is_control() && character != '\n' && character != '\t'
}

/// Whether this is a control character, or a Unicode mark that reverses the direction of the text around it.
fn is_unsafe(character: char) -> bool {
    is_control(character) || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes characters the way JSON does, so that escaping a JSON document keeps its meaning.
fn escape(text: &str, must_escape: fn(char) -> bool) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut escaped, character| {
        if must_escape(character) {
            let _ = write!(escaped, "\\u{:04x}", u32::from(character));
        } else {
            escaped.push(character);
        }
        escaped
    })
}

fn takes_escapes(stream: &impl IsTerminal) -> bool {
    let is_refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    stream.is_terminal() && !is_refused && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// Whether standard output may be coloured and redrawn.
pub fn is_styled() -> bool {
    static STYLED: OnceLock<bool> = OnceLock::new();
    *STYLED.get_or_init(|| takes_escapes(&io::stdout()))
}

pub fn is_stderr_styled() -> bool {
    takes_escapes(&io::stderr())
}

pub fn print(line: &Line) {
    raw((line.render(is_styled()) + "\n").as_bytes());
}

pub fn eprint(line: &Line) {
    let _ = Stderr.write_all((line.render(is_stderr_styled()) + "\n").as_bytes());
}

/// Standard error, for whole lines that must not land among rows that are being redrawn.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        screen::above(|| io::stderr().write_all(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn warn(text: impl Display) {
    eprint(&Line::new(Tone::Waiting, "warning: ").and(Tone::Plain, text));
}

/// Joins the first few items, each on a line of its own, and counts the rest.
pub fn indented(items: impl IntoIterator<Item = impl Display>) -> String {
    const SHOWN: usize = 10;
    let mut items = items.into_iter();
    let shown: String = items.by_ref().take(SHOWN).map(|item| format!("\n  {item}")).collect();
    match items.count() {
        0 => shown,
        more => format!("{shown}\n  and {more} more"),
    }
}

/// Prints text without adding a line end.
pub fn fragment(text: &str) {
    raw(filtered(text.as_bytes()).as_bytes());
}

pub fn filtered(bytes: &[u8]) -> String {
    escape(&String::from_utf8_lossy(bytes).replace("\r\n", "\n"), is_unsafe)
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Notation {
    Yaml,
    Json,
}

impl Notation {
    pub fn print(self, value: &Value) {
        let text = match self {
            Self::Yaml => crate::yaml::write(value),
            Self::Json => format!("{value:#}\n"),
        };
        // Only control characters are escaped here. The YAML writer has escaped those already, and escaping any other
        // character could change what a YAML value means.
        raw(escape(&text, is_control).as_bytes());
    }

    pub fn print_list(self, records: Vec<Value>) {
        self.print(&list(records));
    }
}

pub fn list(records: Vec<Value>) -> Value {
    let mut list = json!({"apiVersion": "v1", "kind": "List"});
    list["items"] = records.into();
    list
}

/// Writes bytes as they are: a task's own output on its way to a file, a pipe or a terminal that it was given.
pub fn raw(bytes: &[u8]) {
    if let Err(error) = screen::above(|| io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())) {
        let _ = FAILURE.set(error);
    }
}

/// Whether a write to standard output has failed. A command that only prints should then end.
pub fn is_closed() -> bool {
    FAILURE.get().is_some()
}

/// Runs `work`, and returns `None` as soon as standard output is closed. That is noticed even while there is nothing to
/// print, so that `| head` ends a watch.
pub async fn unless_closed<T>(work: impl Future<Output = T>) -> Option<T> {
    static HUNG_UP: LazyLock<CancellationToken> = LazyLock::new(|| {
        // When it is asked for no event, `poll` returns only on an error or a hang-up.
        let _ = std::thread::Builder::new().spawn(|| {
            if rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], None)).is_ok() {
                HUNG_UP.cancel();
            }
        });
        CancellationToken::new()
    });
    if is_closed() { None } else { HUNG_UP.run_until_cancelled(work).await }
}

/// The error that made output get lost. A closed pipe does not count, because the reader chose to close it.
pub fn failure() -> Option<&'static io::Error> {
    FAILURE.get().filter(|error| error.kind() != io::ErrorKind::BrokenPipe)
}

/// Aligns cells. Columns only ever widen, so rows may be added after some were printed.
#[derive(Default)]
pub struct Table {
    widths: Vec<usize>,
    rows: Vec<Vec<Line>>,
}

impl Table {
    pub fn new(headings: impl IntoIterator<Item = impl Display>) -> Self {
        let mut table = Self::default();
        table.row(headings.into_iter().map(|heading| Line::new(Tone::Strong, heading)));
        table
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = impl Into<Line>>) {
        let cells: Vec<_> = cells.into_iter().map(|cell| cell.into().fitted(usize::MAX)).collect();
        self.widths.resize(self.widths.len().max(cells.len()), 0);
        for (width, cell) in self.widths.iter_mut().zip(&cells) {
            *width = cell.width().max(*width);
        }
        self.rows.push(cells);
    }

    /// Removes and returns the rows that were added since the last call, aligned.
    pub fn take_lines(&mut self) -> Vec<Line> {
        let join = |cells: Vec<Line>| {
            let filled = cells.iter().rposition(|cell| cell.width() > 0).map_or(0, |last| last + 1);
            let cells = cells.into_iter().zip(&self.widths).take(filled);
            let (line, _) = cells.fold((Line::default(), 0), |(line, gap), (cell, width)| {
                let next_gap = width - cell.width() + 3;
                (line.and(Tone::Plain, " ".repeat(gap)).then(cell), next_gap)
            });
            line
        };
        std::mem::take(&mut self.rows).into_iter().map(join).collect()
    }

    pub fn print(&mut self) {
        raw(self.take_lines().iter().map(|line| line.render(is_styled()) + "\n").collect::<String>().as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out_even_in_colour() {
        let line = Line::new(Tone::Bad, "a\x1b]0;x\x07\r\u{9b}\u{202e}é");
        assert_eq!(line.render(true), "\x1b[31ma\\u001b]0;x\\u0007\\u000d\\u009b\\u202eé\x1b[0m");
    }

    #[test]
    fn wide_characters_keep_columns_in_line() {
        let mut table = Table::new(["NAME", "NOTE"]);
        table.row(["日本", "x"]);
        assert_eq!(table.take_lines()[1].render(false), "日本   x");
    }

    #[test]
    fn a_cell_cannot_forge_a_row() {
        let mut table = Table::new(["NAME", "NOTE", "MORE"]);
        table.row(["first", "a\nb", ""]);
        let lines: Vec<_> = table.take_lines().iter().map(|line| line.render(false)).collect();
        assert_eq!(lines, ["NAME    NOTE   MORE", "first   a b"]);
    }
}
