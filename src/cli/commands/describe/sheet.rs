//! The layout of a description: labelled fields, and then sections.

use std::fmt::Display;

use crate::cli::terminal::out::{self, Line, Table, Tone};

#[derive(Default)]
pub struct Sheet {
    fields: Table,
    sections: Vec<(String, Vec<Line>)>,
}

impl Sheet {
    /// Adds a field, unless its value is empty.
    pub fn field(&mut self, label: &str, value: impl Display) {
        let value = value.to_string();
        if !value.is_empty() {
            self.fields.row([Line::new(Tone::Faint, format_args!("{label}:")), value.into()]);
        }
    }

    pub fn optional(&mut self, label: &str, value: Option<impl Display>) {
        value.into_iter().for_each(|value| self.field(label, value));
    }

    pub fn section(&mut self, title: String, inner: Sheet) {
        self.sections.push((title, inner.lines()));
    }

    pub fn table<const N: usize>(
        &mut self,
        title: &str,
        headings: [&str; N],
        rows: impl IntoIterator<Item = [impl Into<Line>; N]>,
    ) {
        const MAX_ROWS: usize = 100;
        let mut table = Table::new(headings);
        let mut rows = rows.into_iter();
        rows.by_ref().take(MAX_ROWS).for_each(|row| table.row(row));
        let mut lines = table.take_lines();
        match rows.count() {
            0 if lines.len() == 1 => lines = vec![Line::new(Tone::Faint, "none")],
            0 => {}
            more => lines.push(Line::new(Tone::Faint, format_args!("and {more} more"))),
        }
        self.sections.push((title.into(), lines));
    }

    fn lines(mut self) -> Vec<Line> {
        let mut lines = self.fields.take_lines();
        for (title, body) in self.sections {
            lines.extend([Line::default(), Line::new(Tone::Strong, title + ":")]);
            lines.extend(body.into_iter().map(|line| Line::from("  ").then(line)));
        }
        lines
    }

    pub fn print(self) {
        self.lines().iter().for_each(out::print);
    }
}
